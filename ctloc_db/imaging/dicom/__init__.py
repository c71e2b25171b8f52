"""Converts DICOM to volumes: tags -> slices -> stacks, with pixels decoded on demand."""
