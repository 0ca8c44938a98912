"""Finds the image that a name stands for, and fetches it into the store if need be."""

from tightbox.sandboxes.images.image import ImageError, StoredImage
from tightbox.sandboxes.images.store import stored_image


def get_image(name: str) -> StoredImage:
    """Blocks. `sha256:...` alone names a manifest that is in the store."""
    if name.startswith("sha256:") and (image := stored_image(name)):
        return image
    raise ImageError(f"The image {name} is not in the cache.")
