"""The default store, which is one SQLite file in the state directory. All gateways there share it."""
