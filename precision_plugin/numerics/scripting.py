"""Let `torch.jit.script` take a model that has promoted modules.

This function is in users' pickles, so it keeps its name and its file.
"""

import logging

from torch import nn

from precision_plugin.base.stand_ins import GET_STATE
from precision_plugin.numerics.wrappers import HOOK_ID, wrapper_behind

HOOK = "__prepare_scriptable__"
"""torch calls it on each module, and puts the result in the parent. So the promoted modules'
ancestors have it too, and the model itself is left as it was."""


def scriptable_copy(module: nn.Module) -> nn.Module:
    """Return a module that shares the weights of `module`, and has no promotion of its own."""
    copy = object.__new__(type(module))
    own = vars(copy)
    own.update(vars(module), _modules=dict(module._modules))
    own["_forward_hooks"] = module._forward_hooks.copy()
    own["_forward_hooks"].pop(HOOK_ID, None)
    del own[HOOK]
    own.pop(GET_STATE, None)
    if (wrapper := wrapper_behind(own.get("forward"))) is not None:
        del own["forward"]
        own.update({} if wrapper.previous is None else {"forward": wrapper.previous})
        logging.getLogger("precision_plugin").warning(
            "The scripted copy of a %s is not kept in fp32 under autocast.", type(module).__name__
        )
    return copy
