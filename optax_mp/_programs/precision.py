"""What an `autocast` and the rewrites inside it tell each other."""

import jax

KEPT_SCOPE = "keep_float32"
# Around the blocks of an attention whose queries share too few keys for a centre.
BANDS_SCOPE = "bands"
# The name of a kernel's keys, which are rounded only after they are centred.
KEYS_NAME = "keys of an attention"

# While an autocast traces its function: the dtype that it will round to.
lowered_to = jax.make_user_context(None)
