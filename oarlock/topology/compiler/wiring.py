"""Tying a config's layers to each other: in running order, and each group's inside that group."""

import graphlib
from collections.abc import Iterable, Mapping, Sequence

from oarlock.base.errors import ConfigError, choices
from oarlock.proto import LayerConfig, ParameterConfig
from oarlock.proto.model_config_pb2 import MemoryConfig, SubModelConfig
from oarlock.topology.compiler.values import Spec
from oarlock.topology.compiler.vertex import Sources, Vertex, checked_vertex
from oarlock.topology.groups.group import Group
from oarlock.topology.groups.step import Agent, Memory, Step, step_spec
from oarlock.topology.kinds.base import kind_of, layer_error


class Wiring:
    """Makes the vertices of a config.

    Attributes:
        owners: For each layer inside a recurrent group, the name of the innermost one.
        own_layers: The layers in no group, less those whose values a group supplies.
    """

    def __init__(
        self,
        confs: Mapping[str, LayerConfig],
        sub_models: Iterable[SubModelConfig],
        declared: Mapping[str, ParameterConfig],
    ) -> None:
        self._confs, self._declared = confs, declared
        self._groups = {each.name: each for each in sub_models if each.is_recurrent_layer_group}
        self.owners: dict[str, str] = {}
        self._outlets: dict[str, tuple[str, str]] = {}
        for name, sub in self._groups.items():
            if name not in confs or kind_of(confs[name]) is not Group:
                raise ConfigError(f"Sub-model {name!r} has no recurrent_layer_group of its name.")
            for member in sub.layer_names:
                self._require(confs[name], member, confs)
                if self.owners.setdefault(member, name) != name:
                    raise layer_error(confs[member], "is listed in two recurrent groups.")
            self._outlets.update(
                {link.link_name: (name, link.layer_name) for link in sub.out_links}
            )
        for name, (group, _) in self._outlets.items():
            self._require(confs[group], name, self._scope(self.owners.get(group)))
        self.own_layers = [name for name in self._scope(None) if name not in self._outlets]

    def vertices(
        self, group: str | None = None, agents: Mapping[str, Vertex] | None = None
    ) -> dict[str, Vertex]:
        """Those of one group, which starts from its `agents`, or those that are in no group."""
        confs, vertices = self._scope(group), dict(agents or {})
        sources = {name: self._sources(conf) for name, conf in confs.items()}
        for name in self._running_order(confs, sources):
            if name not in vertices:
                conf = confs[name]
                specs = [_spec(conf, vertices, *source) for source in sources[name]]
                vertices[name] = self._vertex(conf, sources[name], specs)
        return vertices

    def _scope(self, group: str | None) -> dict[str, LayerConfig]:
        return {name: conf for name, conf in self._confs.items() if self.owners.get(name) == group}

    def _sources(self, conf: LayerConfig) -> Sources:
        if conf.name in self._outlets:
            return (self._outlets[conf.name],)
        if sub := self._groups.get(conf.name):
            boots = [each.boot_layer_name for each in sub.memories if each.boot_layer_name]
            read = dict.fromkeys([*(link.layer_name for link in sub.in_links), *boots])
            return tuple((name, "") for name in read)
        return tuple((each.input_layer_name, each.input_layer_argument) for each in conf.inputs)

    def _running_order(
        self, confs: Mapping[str, LayerConfig], sources: Mapping[str, Sources]
    ) -> list[str]:
        read = {name: [source for source, _ in sources[name]] for name in confs}
        for name, conf in confs.items():
            for source in read[name]:
                self._require(conf, source, confs)
        try:
            return list(graphlib.TopologicalSorter(read).static_order())
        except graphlib.CycleError as error:
            cycle = error.args[1]
            raise layer_error(
                confs[cycle[0]], f"is part of a cycle: {' -> '.join(map(repr, cycle))}."
            ) from None

    def _require(self, conf: LayerConfig, name: str, scope: Mapping[str, LayerConfig]) -> None:
        if name not in self._confs:
            raise layer_error(
                conf, f"reads layer {name!r}, which does not exist. {choices(name, scope)}"
            )
        if name not in scope:
            raise layer_error(
                conf,
                f"reads layer {name!r} across the border of a recurrent group. Only in_links, "
                "out_links and the boot layers of memories cross it.",
            )

    def _vertex(self, conf: LayerConfig, sources: Sources, specs: Sequence[Spec]) -> Vertex:
        if conf.name in self._groups:
            step = self._step(conf, [name for name, _ in sources], specs)
            group = Group(conf, specs, step, self._declared)
            return Vertex(group, sources, {name: name for name in group.weights})
        kind = Agent if conf.name in self._outlets else kind_of(conf)
        if kind is Group:
            raise layer_error(conf, "has no sub-model of its name to run.")
        if kind is Agent and conf.name not in self._outlets:
            raise layer_error(conf, "is named by no link or memory of a recurrent group.")
        return checked_vertex(kind(conf, specs), sources, self._declared)

    def _step(self, conf: LayerConfig, sources: Sequence[str], specs: Sequence[Spec]) -> Step:
        sub, scope = self._groups[conf.name], self._scope(conf.name)
        inner = [each.link_name for each in sub.in_links]
        inner += [each.link_name for each in sub.memories]
        inner += [each.layer_name for each in sub.memories]
        inner += [each.layer_name for each in sub.out_links]
        for name in [*inner, *filter(None, [sub.generator.eos_layer_name])]:
            self._require(conf, name, scope)

        agents: dict[str, Spec] = {}
        links, statics, memories = {}, {}, []
        for link in sub.in_links:
            at = sources.index(link.layer_name)
            agents[link.link_name] = step_spec(specs[at])
            if specs[at].steps:
                links[link.link_name] = at
            else:
                statics[link.link_name] = at
        for each in sub.memories:
            name = each.link_name
            if not each.boot_layer_name:
                agents[name], memory = self._memory_without_boot_layer(each, scope[name])
                memories.append(memory)
                continue
            at = sources.index(each.boot_layer_name)
            agents[name] = specs[at]
            if each.layer_name == name:
                statics[name] = at
            else:
                memories.append(Memory(name, each.layer_name, boot=at))
        starts = {
            name: checked_vertex(Agent(scope[name], [spec]), (), self._declared)
            for name, spec in agents.items()
        }
        return Step(
            self._step_vertices(sub, starts),
            links,
            statics,
            tuple(memories),
            tuple(link.layer_name for link in sub.out_links),
            sub.reversed,
            sub.generator if sub.HasField("generator") else None,
        )

    def _step_vertices(
        self, sub: SubModelConfig, agents: Mapping[str, Vertex]
    ) -> dict[str, Vertex]:
        if sub.HasField("generator") and sub.out_links:
            # The search gives each path one id, whatever number of them this layer would list.
            single = LayerConfig()
            single.CopyFrom(self._confs[sub.out_links[0].layer_name])
            single.ClearField("beam_size")
            self._confs = {**self._confs, single.name: single}
        return self.vertices(sub.name, agents)

    def _memory_without_boot_layer(
        self, memory: MemoryConfig, agent: LayerConfig
    ) -> tuple[Spec, Memory]:
        if agent.size < 1:
            raise layer_error(agent, "needs a size of at least 1.")
        name, spec, bias = agent.name, Spec((agent.size,)), None
        if memory.HasField("boot_with_const_id"):
            first = memory.boot_with_const_id
            if first >= agent.size:
                raise layer_error(agent, f"starts from id {first}, but has {agent.size} classes.")
            return Spec((), classes=agent.size), Memory(name, memory.layer_name, first_id=first)
        if memory.boot_bias_parameter_name:
            conf = LayerConfig(
                name=name,
                type="addto",
                active_type=memory.boot_bias_active_type,
                unclipped_activation=agent.unclipped_activation,
                bias_parameter_name=memory.boot_bias_parameter_name,
            )
            conf.inputs.add(input_layer_name="")
            bias = checked_vertex(kind_of(conf)(conf, [spec]), (("", ""),), self._declared)
        return spec, Memory(name, memory.layer_name, bias=bias)


def _spec(conf: LayerConfig, vertices: Mapping[str, Vertex], source: str, extra: str) -> Spec:
    kind = vertices[source].kind
    if extra and extra not in kind.extras:
        raise layer_error(conf, f"reads output {extra!r} of {source!r}, which has no such.")
    if isinstance(kind, Group) and not extra:
        raise layer_error(conf, f"reads group {source!r} itself. Read one of its gather_agents.")
    return kind.extras[extra] if extra else kind.output
