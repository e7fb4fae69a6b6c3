"""The network configuration of liblsl.

By default, liblsl multicasts its discovery queries to the whole site. This configuration limits them to this machine
and the peers in `lsl.peers`.
"""

import secrets

import pylsl

from affectloop.core.config.settings import LslSettings


def format_lsl_config(settings: LslSettings) -> str:
    """Return the text of liblsl's configuration. It uses no multicast: each of `settings.peers` is queried directly."""
    # Unless this machine is among the peers, only one of its outlets may reply.
    peers = ", ".join(("127.0.0.1", *settings.peers))
    return (
        "[ports]\nIPv6 = disable\n"
        "[multicast]\nResolveScope = machine\nListenAddress = 127.0.0.1\nMachineAddresses = {127.0.0.1}\n"
        f"[lab]\nKnownPeers = {{{peers}}}\n"
        "[log]\nlevel = -3\n"  # liblsl logs each closed stream as an error, which affectloop reports itself
    )


def configure_lsl(settings: LslSettings) -> None:
    """Apply `settings` to liblsl. Call this before any other use of LSL, which is configured once per process."""
    pylsl.set_config_content(format_lsl_config(settings))


def open_resolver(expiry_s: float) -> pylsl.ContinuousResolver:
    """Return a resolver of all streams that accepts replies only from the machines that it queries.

    liblsl accepts replies on every interface, and checks only that they contain a hash of the query. A random term
    makes that hash unknown to any machine that has not received the query.

    Parameters
    ----------
    expiry_s
        How long a stream stays listed after its last reply.
    """
    return pylsl.ContinuousResolver(pred=f"name!='{secrets.token_hex(16)}'", forget_after=expiry_s)
