"""Random pods, built one constraint at a time.

A family changes a pod step by step, and after each step yields the kind of constraint that it added. Two pods
that are one step apart and fit different nodes show that this kind decided a case. Values come from small
sets, so that they often collide and often land exactly on a limit.
"""

import random

from tests.support.kubernetes.objects import HOSTNAME, ZONE, claimed, container

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
NODES = [f"n{number}" for number in range(1, 9)]
NAMESPACES = {"default": {}, "red": {"team": "a", "stage": "live"}, "blue": {"team": "b", "stage": "live"}}
NODE_LABELS = {ZONE: ["a", "b", "c"], "rack": ["r1", "r2", ""], "rank": ["2", "05", "10", "high"]}
POD_LABELS = {"app": ["web", "db"], "tier": ["front", "back"], "release": ["1", "2"]}
TAINTS = {"dedicated": ["db", "web"], "spot": [""]}
EFFECTS = ["NoSchedule", "NoExecute", "PreferNoSchedule"]
TOPOLOGY_KEYS = [HOSTNAME, ZONE, "rack"]
GPU, RUNTIME_CLASS = "example.com/gpu", "sandbox"
# A pod names only claims of this namespace. Those that count toward a limit are never shared.
STORED = "red"
PLACED_CLAIMS, ZONED_CLAIMS, SOLE_CLAIMS, COUNTED_CLAIMS = (
    [f"{kind}-{number}" for number in range(3)] for kind in ("placed", "zoned", "sole", "counted")
)
# kube-scheduler 1.34.3 takes a pending pod's namespace selector to match every namespace if it would match
# one with no labels, as a lone NotIn does. Dunnage follows the API's definition. With this added, they agree.
ANY_NAMESPACE = {"key": "kubernetes.io/metadata.name", "operator": "Exists"}


class Dice(random.Random):
    def chance(self, odds):
        return self.random() < odds

    def some(self, items, most=2):
        return self.sample(list(items), self.randint(1, min(most, len(items))))

    def labels(self, choices, odds):
        return {key: self.choice(values) for key, values in choices.items() if self.chance(odds)}

    def expression(self, choices, operators=("In", "NotIn", "Exists", "DoesNotExist")):
        key, operator = self.choice(list(choices)), self.choice(operators)
        if operator in ("Gt", "Lt"):
            return {"key": "rank", "operator": operator, "values": [self.choice(["2", "5", "10"])]}
        return {
            "key": key,
            "operator": operator,
            "values": self.some(choices[key]) if "In" in operator else [],
        }

    def node_expression(self):
        return self.expression(NODE_LABELS, ("In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"))

    def selector(self):
        """It leaves `release` alone, which is for matchLabelKeys."""
        choices = {key: POD_LABELS[key] for key in ("app", "tier")}
        if self.chance(0.6):
            return {"matchLabels": {key: self.choice(choices[key]) for key in self.some(choices)}}
        return {"matchExpressions": [self.expression(choices)]}

    def requests(self):
        return {"cpu": f"{self.choice([0, 500, 1000, 2000])}m", "memory": f"{self.choice([0, 1, 2, 4])}Gi"}


def resources(dice, pod):
    spec = pod["spec"]
    spec["containers"][0]["resources"]["requests"] = dice.requests()
    yield "requests"
    for step in dice.sample(range(6), dice.randint(1, 3)):
        name = f"extra-{step}"
        if step == 0:
            spec["containers"].append(container(name, resources={"limits": dice.requests()}))
            yield "limits without requests"
        elif step == 1:
            spec["runtimeClassName"] = RUNTIME_CLASS
            yield "overhead"
        elif step < 4:
            spec.setdefault("initContainers", []).append(container(name, dice.requests()))
            yield "init container"
        else:
            sidecar, others = (
                container(name, dice.requests(), restartPolicy="Always"),
                spec.get("initContainers", []),
            )
            spec["initContainers"] = [sidecar, *others] if dice.chance(0.7) else [*others, sidecar]
            yield "sidecar"


def pod_resources(dice, pod):
    pod["spec"]["containers"][0]["resources"]["requests"] = {"cpu": "500m", "memory": "1Gi"}
    yield "requests"
    whole = {"cpu": dice.choice([1, 2, 3]), "memory": dice.choice(["2Gi", "4Gi", "6Gi"])}
    pod["spec"]["resources"] = {"requests": {name: whole[name] for name in dice.some(whole)}}
    yield "pod-level resources"
    pod["spec"]["runtimeClassName"] = RUNTIME_CLASS
    yield "overhead"


def other_resources(dice, pod):
    name, amounts = dice.choice([(GPU, [0, 1, 2]), ("ephemeral-storage", ["5G", "5Gi", "1e10"])])
    pod["spec"]["containers"].append(container("other", {name: dice.choice(amounts)}))
    yield name


def node_selector(dice, pod):
    pod["spec"]["nodeSelector"] = {key: dice.choice(NODE_LABELS[key]) for key in dice.some(NODE_LABELS, 1)}
    yield "node selector"


def node_affinity(dice, pod):
    terms = []
    _affinity(pod, "nodeAffinity")[REQUIRED] = {"nodeSelectorTerms": terms}
    for _ in range(dice.randint(1, 2)):
        terms.append(term := {})
        if dice.chance(0.15):
            yield "empty node term"
            continue
        for _ in range(dice.randint(1, 2)):
            if dice.chance(0.2):
                name = {"key": "metadata.name", "values": [dice.choice(NODES)]}
                term.setdefault("matchFields", []).append(name | {"operator": dice.choice(["In", "NotIn"])})
                yield "matchFields"
            else:
                term.setdefault("matchExpressions", []).append(expression := dice.node_expression())
                yield f"node affinity {expression['operator']}"


def tolerations(dice, pod):
    held = pod["spec"].setdefault("tolerations", [])
    for _ in range(2):
        key, effect = dice.choice(list(TAINTS)), dice.choice(["", "", *EFFECTS])
        kind, toleration = dice.choice(
            [
                ("toleration of a value", {"key": key, "value": dice.choice(TAINTS[key])}),
                ("toleration of a key", {"key": key, "operator": "Exists"}),
                ("toleration of any key", {"operator": "Exists"}),
                ("toleration of a cordon", {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}),
            ]
        )
        held.append(toleration | {"effect": effect})
        yield kind


def pod_affinity(dice, pod):
    yield from _peer_terms(dice, pod, "podAffinity")


def pod_anti_affinity(dice, pod):
    yield from _peer_terms(dice, pod, "podAntiAffinity")


def self_affinity(dice, pod):
    """No other pod has the label, so it may start anywhere, until it stops matching its own terms."""
    term = {"labelSelector": {"matchLabels": {"app": "new"}}, "topologyKey": dice.choice(TOPOLOGY_KEYS)}
    _affinity(pod, "podAffinity").setdefault(REQUIRED, []).append(term)
    yield "podAffinity"
    pod["metadata"]["labels"]["app"] = "new"
    yield "self-affinity"


def _peer_terms(dice, pod, side):
    terms = _affinity(pod, side).setdefault(REQUIRED, [])
    for number in range(dice.randint(1, 2)):
        terms.append(term := {"labelSelector": dice.selector(), "topologyKey": dice.choice(TOPOLOGY_KEYS)})
        yield f"second {side} term" if number else side
        if dice.chance(0.4):
            term["namespaces"] = dice.some(NAMESPACES)
            yield f"{side} namespaces"
        if dice.chance(0.4):
            expressions = [dice.expression({"team": ["a", "b"], "stage": ["live"]}), ANY_NAMESPACE]
            term["namespaceSelector"] = {"matchExpressions": expressions} if dice.chance(0.7) else {}
            yield f"{side} namespace selector"
        if dice.chance(0.2):
            term[dice.choice(["matchLabelKeys", "mismatchLabelKeys"])] = ["release"]
            yield f"{side} label keys"
        elif dice.chance(0.25):
            term["labelSelector"] = dice.choice([None, {}])
            yield f"{side} with {'no' if term['labelSelector'] is None else 'an empty'} selector"


def spread(dice, pod):
    rules = pod["spec"].setdefault("topologySpreadConstraints", [])
    for number, key in enumerate(dice.some(TOPOLOGY_KEYS)):
        rule = {"topologyKey": key, "maxSkew": dice.choice([1, 1, 2]), "whenUnsatisfiable": "DoNotSchedule"}
        own = pod["metadata"]["labels"].get("app")
        rule["labelSelector"] = {"matchLabels": {"app": own}} if own and dice.chance(0.6) else dice.selector()
        rules.append(rule)
        yield "second spread" if number else "spread"
        for field, value in dice.some([("minDomains", dice.randint(2, 4)), ("nodeTaintsPolicy", "Honor")]):
            rule[field] = value
            yield field
        if dice.chance(0.3):
            rule["matchLabelKeys"] = ["release"]
            yield "spread matchLabelKeys"
        elif dice.chance(0.3):
            rule["labelSelector"] = dice.choice([None, {}])
            yield f"spread with {'no' if rule['labelSelector'] is None else 'an empty'} selector"


def narrowed_spread(dice, pod):
    yield from dice.choice([node_selector, node_affinity])(dice, pod)
    yield from spread(dice, pod)
    for rule in pod["spec"]["topologySpreadConstraints"]:
        rule["nodeAffinityPolicy"] = "Ignore"
    yield "nodeAffinityPolicy"


def host_ports(dice, pod):
    port = {"containerPort": 80, "hostPort": dice.choice([80, 80, 81])}
    pod["spec"]["containers"].append(server := container("server", ports=[port]))
    yield "host port"
    if dice.chance(0.6):
        port["hostIP"] = dice.choice(["127.0.0.1", "127.0.0.2", "0.0.0.0"])
        yield "host port's address"
    if dice.chance(0.3):
        port["protocol"] = dice.choice(["UDP", "SCTP"])
        yield "host port's protocol"
    if dice.chance(0.4):
        pod["spec"].setdefault("initContainers", []).append(pod["spec"]["containers"].pop())
        yield "init container's host port"
        if dice.chance(0.7):
            server["restartPolicy"] = "Always"
            yield "sidecar's host port"


def volumes(dice, pod):
    kinds = {
        "volume's node affinity": dice.some(PLACED_CLAIMS, 1),
        "volume's zone label": dice.some(ZONED_CLAIMS, 1),
        "ReadWriteOncePod": dice.some(SOLE_CLAIMS, 1),
        "attach limit": dice.some(COUNTED_CLAIMS),
    }
    for kind in dice.some(kinds):
        pod["spec"].setdefault("volumes", []).extend(claimed(*kinds[kind]))
        yield kind


def gates(dice, pod):
    pod["spec"]["schedulingGates"] = [{"name": "example.com/quota"}]
    yield "scheduling gate"


def preferences(dice, pod):
    """None of these may rule a node out, so they are no kind of constraint."""
    key = dice.choice(TOPOLOGY_KEYS)
    near = {"weight": 100, "podAffinityTerm": {"labelSelector": dice.selector(), "topologyKey": key}}
    _affinity(pod, dice.choice(["podAffinity", "podAntiAffinity"]))[PREFERRED] = [near]
    liked = {"weight": 100, "preference": {"matchExpressions": [dice.node_expression()]}}
    _affinity(pod, "nodeAffinity")[PREFERRED] = [liked]
    rule = {"topologyKey": key, "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}
    pod["spec"].setdefault("topologySpreadConstraints", []).append(rule | {"labelSelector": dice.selector()})
    yield None


def _affinity(pod, side):
    return pod["spec"].setdefault("affinity", {}).setdefault(side, {})


# A pod takes at most one family from each row, and the number is the row's weight.
FAMILIES = [
    (4, [resources, resources, pod_resources]),
    (1, [other_resources]),
    (3, [node_selector, node_affinity, node_affinity, node_affinity]),
    (3, [tolerations]),
    (4, [pod_affinity, pod_affinity, pod_affinity, self_affinity]),
    (3, [pod_anti_affinity]),
    (6, [spread, narrowed_spread]),
    (3, [host_ports]),
    (3, [volumes]),
    (1, [gates, preferences, preferences]),
]
