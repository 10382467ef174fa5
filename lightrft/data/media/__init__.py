"""Decoders of audio, images and video."""
