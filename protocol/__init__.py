"""Messages, identities and the encrypted links that carry them."""

from layerswarm.common.deprecation import keep_old_paths

keep_old_paths(__name__)
