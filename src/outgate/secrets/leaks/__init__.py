"""The leak guard, which stops exfiltration of known secret values and well-known token formats.

`guard` decides, `matcher` searches, `forms` and `escapes` define the encodings that are covered, `tokens`
lists the formats, and `loader` supplies the values.
"""
