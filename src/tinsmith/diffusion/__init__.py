"""Pipelines of diffusers: their files, their components and their adapters."""
