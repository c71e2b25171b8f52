"""The scale, landmarks, regions and annotation files."""
