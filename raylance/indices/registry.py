"""The former home of `codec_for`."""

from raylance.indices.codec import codec_for

__all__ = ["codec_for"]
