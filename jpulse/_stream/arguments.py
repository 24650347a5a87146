"""A stream's arguments: which are streamed, per lane or shared, and what `step` accepts for each."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jpulse._lanes.arguments import Layout, is_array, split
from jpulse._lanes.structure import size_in_bytes
from jpulse._stream.packing import Packing, pack, unpack
from jpulse._types import PER_LANE, SHARED, STREAMED, Pulse, array_type, role


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["arrays"],
    meta_fields=["recipe", "packing"],
    drop_fields=["checksums"],
)
@dataclasses.dataclass(frozen=True, repr=False)
class Prepared:
    """Stands in for a shared argument. The first holds all that a step needs of the weights.

    Attributes:
        arrays: what a step needs.
        recipe: how they were made.
        packing: how they were then laid out for a device, if at all.
        checksums: of the weights that they were made from, until a transformation rebuilds this record.
    """

    arrays: tuple[jax.Array, ...]
    recipe: str
    packing: Packing = ()
    checksums: Sequence[jax.Array] | None = None

    def __repr__(self) -> str:
        return f"Prepared({size_in_bytes(self):,} bytes)"

    def packed(self, packing: Packing) -> "Prepared":
        """The same weights in this layout."""
        if packing == self.packing:
            return self
        arrays = self.unpacked().arrays
        return Prepared(pack(packing, arrays) if packing else arrays, self.recipe, packing, self.checksums)

    def unpacked(self) -> "Prepared":
        """The same weights in a form that is alike on all devices."""
        return Prepared(unpack(self.packing, self.arrays), self.recipe) if self.packing else self


def unpacked(tree: Any) -> Any:
    """With `Prepared.unpacked` of each one in it. Shapes may stand for their arrays."""

    def one(x: Prepared) -> Prepared:
        is_abstract = any(isinstance(array, jax.ShapeDtypeStruct) for array in x.arrays)
        return jax.eval_shape(Prepared.unpacked, x) if is_abstract else x.unpacked()

    is_prepared = lambda x: isinstance(x, Prepared)
    return jax.tree.map(lambda x: one(x) if is_prepared(x) else x, tree, is_leaf=is_prepared)


@dataclasses.dataclass(frozen=True)
class Slot:
    """One array among the arguments. `pulse` is given if it is streamed."""

    name: str
    role: str
    type: jax.ShapeDtypeStruct
    pulse: Pulse | None

    def of(self, frames: int) -> jax.ShapeDtypeStruct:
        """Its type, with so many frames if it is streamed."""
        if self.pulse is None:
            return self.type
        shape = [frames if axis == self.pulse.axis else n for axis, n in enumerate(self.type.shape)]
        return jax.ShapeDtypeStruct(tuple(shape), self.type.dtype)


class Signature:
    """What `pulsify` or `from_step` was given in place of the function's arguments.

    Attributes:
        roles: of each argument.
        slots: the arrays of all arguments, in order. Elsewhere a slot goes by its index here.
        pulses: those of the streamed slots.
        frames: in the first of them.
        arguments: those given, with shapes in place of shared arrays.
    """

    def __init__(self, arguments: Sequence[Any], caller: str = "pulsify") -> None:
        self.roles = [role(argument) for argument in arguments]
        self.slots: list[Slot] = []
        self._layouts: list[Layout] = []
        self._counts: list[int] = []
        self._recipes = {i: x.recipe for i, x in enumerate(arguments) if isinstance(x, Prepared)}
        for position, (argument, kind) in enumerate(zip(arguments, self.roles)):
            example = argument.example if kind == PER_LANE else argument
            slots = [
                _slot(caller, f"argument {position}{jax.tree_util.keystr(path)}", kind, leaf)
                for path, leaf in jax.tree.leaves_with_path(example)
                if is_array(leaf) or kind == STREAMED or role(leaf) != SHARED
            ]
            if kind == STREAMED:
                example = jax.tree.map(lambda pulse: 0.0, example)
            self._layouts.append(split(example, None)[0])
            self._counts.append(len(slots))
            self.slots += slots
        self.pulses = [slot.pulse for slot in self.slots if slot.pulse]
        if not self.pulses:
            raise TypeError("pulsify: mark the streamed argument, as in pulsify(fn, jpulse.Pulse((16, 64))).")
        self.frames = self.pulses[0].frames
        examples = self.join([slot.type for slot in self.slots])
        self.arguments = tuple(
            example if kind == SHARED else given
            for example, given, kind in zip(examples, arguments, self.roles)
        )

    def indices(self, *roles: str) -> list[int]:
        """The slots that have one of these roles."""
        return [index for index, slot in enumerate(self.slots) if slot.role in roles]

    def positions(self, kind: str) -> list[int]:
        """The arguments that have this role."""
        return [position for position, given in enumerate(self.roles) if given == kind]

    def frames_of(self, pulse: Pulse, length: Any) -> Any:
        """The length that `fn` sees for one streamed argument, when the first has `length` frames."""
        first, common = self.pulses[0].multiple, math.gcd(pulse.frames, self.frames)
        share = -(-(-(-length // first) * first) * (pulse.frames // common) // (self.frames // common))
        return -(-share // pulse.multiple) * pulse.multiple

    def whole(self, length: Any) -> list[jax.ShapeDtypeStruct]:
        """The arrays that `fn` takes at a length."""
        return [slot.of(self.frames_of(slot.pulse, length) if slot.pulse else 0) for slot in self.slots]

    def spell(self, length: int) -> str:
        """Tells where the sizes in the function's own error come from."""
        listed = [
            f"{array_type(x)} as {slot.name} (time on axis {slot.pulse.axis})"
            for slot, x in zip(self.slots, self.whole(length))
            if slot.pulse
        ]
        return f"pulsify called the function with {', '.join(listed)}. Pulse(axis=) says which axis is time."

    def join(self, arrays: Sequence[Any]) -> list[Any]:
        """The arguments, from one array for each slot."""
        rest = iter(arrays)
        return [
            layout.join((), [next(rest) for _ in range(n)]) for layout, n in zip(self._layouts, self._counts)
        ]

    def split(self, arguments: Sequence[Any], caller: str) -> tuple[Prepared | list[Any], list[Any]]:
        """The shared arrays, or their prepared form, and all the others."""
        if len(arguments) != len(self.roles):
            raise TypeError(
                f"{caller} takes the {len(self.roles)} argument(s) that the function does "
                f"({', '.join(self.roles)}), not {len(arguments)}."
            )
        shared = [x for x, kind in zip(arguments, self.roles) if kind == SHARED]
        others = [
            leaf
            for position, (argument, kind) in enumerate(zip(arguments, self.roles))
            if kind != SHARED
            for leaf in self.arrays(position, argument)
        ]
        return self.shared(shared), others

    def shared(self, arguments: Sequence[Any]) -> Prepared | list[Any]:
        """The arrays of the shared arguments, or their prepared form."""
        positions = self.positions(SHARED)
        if len(arguments) != len(positions):
            raise TypeError(f"prepare takes the {len(positions)} shared argument(s), not {len(arguments)}.")
        # A step written by hand may take what another stream has prepared as an ordinary argument.
        prepared = [
            isinstance(x, Prepared) and x.recipe != self._recipes.get(position)
            for position, x in zip(positions, arguments)
        ]
        if not any(prepared):
            return [leaf for pair in zip(positions, arguments) for leaf in self.arrays(*pair)]
        if not all(prepared):
            raise TypeError("Pass all that `prepare` returned, or none of it.")
        return arguments[0]

    def arrays(self, position: int, argument: Any) -> list[Any]:
        """The leaves of one argument that have slots. Raises if the others have changed."""
        leaves, tree = jax.tree.flatten(argument)
        if tree != (expected := self._layouts[position].tree):
            raise ValueError(
                f"Argument {position} does not have the structure that the stream was made with.\n"
                f"  expected: {expected}\n  given:    {tree}"
            )
        return self._without_statics(position, leaves)

    def loose_arrays(self, position: int, argument: Any) -> list[Any]:
        """The same where a list of numbers may stand for an array, and None for a whole streamed argument."""
        if argument is None and self.roles[position] == STREAMED:
            return [None] * self._counts[position]
        return self._without_statics(position, self._layouts[position].tree.flatten_up_to(argument))

    def _without_statics(self, position: int, leaves: list[Any]) -> list[Any]:
        if len(leaves) == self._counts[position]:
            return leaves
        layout, arrays = self._layouts[position], []
        for index, (leaf, slot) in enumerate(zip(leaves, layout.slots)):
            if isinstance(slot, str):
                arrays.append(leaf)
            elif leaf is not slot.value and (isinstance(leaf, jax.Array | np.ndarray) or leaf != slot.value):
                paths = jax.tree.leaves_with_path(layout.tree.unflatten(range(len(leaves))))
                raise ValueError(
                    f"Argument {position}{jax.tree_util.keystr(paths[index][0])} is static, and cannot "
                    f"become {leaf!r}: it was {slot.value!r} when the stream was made. Only arrays and "
                    "floats can change: for an integer, give np.int32(0) as the example. Under jit, pass "
                    "stream.prepare(...) in place of arguments with static leaves."
                )
        return arrays

    def width_of(self, shapes: Mapping[int, Sequence[int]]) -> int:
        """The pulses in a step's chunks, from each slot's shape. If they fit no number, 1."""
        shape, pulse = shapes[self.indices(STREAMED)[0]], self.pulses[0]
        if len(shape) != len(pulse.shape) or shape[pulse.axis] % pulse.frames:
            return 1
        return max(shape[pulse.axis] // pulse.frames, 1)

    def checked(self, arrays: Mapping[int, Any], width: int | None = 1) -> dict[int, jax.Array]:
        """Each slot's array as a JAX array, if it fits. A signal has `width` pulses, or any length."""
        return {index: _checked(self.slots[index], x, width) for index, x in arrays.items()}


def _slot(caller: str, name: str, kind: str, leaf: Any) -> Slot:
    if (kind == STREAMED) != isinstance(leaf, Pulse) or role(leaf) == PER_LANE:
        raise TypeError(
            f"{caller}: {name} is {leaf!r}. An argument is all Pulses, one PerLane, or has neither in it."
        )
    if kind == STREAMED:
        return Slot(name, kind, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), leaf)
    aval = jax.typeof(leaf)
    return Slot(name, kind, jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type), None)


def _checked(slot: Slot, x: Any, width: int | None) -> jax.Array:
    x, pulse = jnp.asarray(x), slot.pulse
    frames = x.shape[pulse.axis] if pulse and x.ndim == len(pulse.shape) else None
    wanted = slot.type
    if pulse and (width or frames is not None):
        wanted = slot.of(width * pulse.frames if width else frames or 0)
    # A Python number takes the dtype that it meets, as it would in the function.
    takes_dtype = jax.typeof(x).weak_type and np.can_cast(x.dtype, wanted.dtype, "same_kind")
    if takes_dtype and not (wanted.weak_type and x.dtype == wanted.dtype):
        x = x.astype(wanted.dtype)
    if x.shape != wanted.shape or x.dtype != wanted.dtype:
        hint = ""
        if x.shape[1:] == slot.type.shape and slot.role != SHARED:
            hint = " For many streams, use stream.lanes or jax.vmap."
        elif pulse and width and frames is not None and (frames % pulse.frames or not frames):
            hint = " To end a stream, pad its last chunk to a full pulse and pass `length`."
        raise ValueError(f"Expected {array_type(wanted)}, not {array_type(x)}, for {slot.name}.{hint}")
    return x
