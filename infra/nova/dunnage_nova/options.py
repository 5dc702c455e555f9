"""The `[dunnage]` section of nova.conf."""

from oslo_config import cfg

OPTIONS = [
    cfg.URIOpt("url", default="http://127.0.0.1:8480", schemes=["http", "https"], help="Dunnage's api."),
    cfg.StrOpt("fleet", help="The fleet, where Dunnage has several."),
    cfg.StrOpt("token", secret=True, help="The api's bearer token."),
    cfg.StrOpt("token_file", help="A file that holds the token. It is read for each call."),
    cfg.StrOpt("ca_file", help="The authorities that an https address is verified with."),
    cfg.FloatOpt("timeout", default=5.0, min=0.1, help="Seconds to wait for an answer."),
    cfg.BoolOpt(
        "fail_closed",
        default=False,
        help="Without an answer, refuse every host, even if Dunnage has never told of tenant fences.",
    ),
    cfg.StrOpt("pipeline", help="The pipeline for every request. By default Dunnage infers one."),
    cfg.BoolOpt("send_weights", default=False, help="Send the weights of Nova's own weighers, not zeros."),
    cfg.BoolOpt(
        "domain_names",
        default=False,
        help="Send the name of each project's domain, even if no tenant filter needs it.",
    ),
    cfg.FloatOpt(
        "rank_weight",
        default=50.0,
        min=0,
        help="What one place in Dunnage's order is worth. The default outweighs Nova's usual weighers, "
        "but not those for failed builds and other cells.",
    ),
]

cfg.CONF.register_opts(OPTIONS, group="dunnage")


def settings() -> cfg.ConfigOpts.GroupAttr:
    return cfg.CONF.dunnage


def list_opts() -> list[tuple[str, list[cfg.Opt]]]:
    return [("dunnage", OPTIONS)]
