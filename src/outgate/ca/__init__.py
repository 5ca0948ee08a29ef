"""The certificate authority, its leaf certificates, and the settings that make clients trust it. Internal."""
