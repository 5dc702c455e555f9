"""How an API server is reached, and as whom: a kubeconfig means here what it means to kubectl.

No message of this folder quotes a value that may be secret. Of this platform, it imports only `base`.
"""

from dunnage.runtime.base.tasks import Interrupted


class BadCredentials(Interrupted):
    """The kubeconfig, its plug-in or the service account's files cannot be used."""
