"""Config files: derecho.cfg, derecho_node.cfg and the node.cfg that they name."""

from rdmap2p.cluster.config.ini import Entry, Section
from rdmap2p.cluster.config.keys import ThisNode
from rdmap2p.cluster.config.render import render_node_config
from rdmap2p.cluster.config.settings import Settings, load_node_config, load_settings

__all__ = [
    "Entry",
    "Section",
    "Settings",
    "ThisNode",
    "load_node_config",
    "load_settings",
    "render_node_config",
]
