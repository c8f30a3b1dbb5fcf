"""The bundled Profiles, installed as the data package verifier_profiles."""
