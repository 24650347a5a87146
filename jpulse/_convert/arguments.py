"""The arguments of a pulsified function: which are streamed, and what `step` accepts for each."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jpulse._lanes.arguments import Layout, is_array, split
from jpulse._lanes.structure import size_in_bytes
from jpulse._types import PER_LANE, SHARED, STREAMED, Pulse, array_type, role


@functools.partial(jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["recipe"])
@dataclasses.dataclass(frozen=True, repr=False)
class Prepared:
    """Stands in for a shared argument. The first holds all that a step needs of the weights."""

    arrays: tuple[jax.Array, ...]
    recipe: int

    def __repr__(self) -> str:
        return f"Prepared({size_in_bytes(self):,} bytes)"


@dataclasses.dataclass(frozen=True)
class Slot:
    """One array among the arguments. `pulse` is given if it is streamed."""

    name: str
    role: str
    type: jax.ShapeDtypeStruct
    pulse: Pulse | None


class Signature:
    """What `pulsify` was given in place of the function's arguments."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.roles = [role(argument) for argument in arguments]
        self.slots: list[Slot] = []
        self._layouts: list[Layout] = []
        self._slots_of: list[list[Slot]] = []
        for position, (argument, kind) in enumerate(zip(arguments, self.roles)):
            example = argument.example if kind == PER_LANE else argument
            slots = [
                _slot(f"argument {position}{jax.tree_util.keystr(path)}", kind, leaf)
                for path, leaf in jax.tree.leaves_with_path(example)
                if is_array(leaf) or kind == STREAMED or role(leaf) != SHARED
            ]
            if kind == STREAMED:
                example = jax.tree.map(lambda pulse: 0.0, example)
            self._layouts.append(split(example, None)[0])
            self._slots_of.append(slots)
            self.slots += slots
        self.pulses = [slot.pulse for slot in self.slots if slot.pulse]
        if not self.pulses:
            raise TypeError("pulsify: mark the streamed argument, as in pulsify(fn, jpulse.Pulse((16, 64))).")
        self.frames = self.pulses[0].frames

    def frames_of(self, pulse: Pulse, length: Any) -> Any:
        """The length that `fn` sees for one streamed argument, when the first has `length` frames."""
        first, common = self.pulses[0].multiple, math.gcd(pulse.frames, self.frames)
        share = -(-(-(-length // first) * first) * (pulse.frames // common) // (self.frames // common))
        return -(-share // pulse.multiple) * pulse.multiple

    def whole(self, length: Any) -> list[jax.ShapeDtypeStruct]:
        """The arrays that `fn` takes at a length."""

        def resized(pulse: Pulse) -> jax.ShapeDtypeStruct:
            shape = list(pulse.shape)
            shape[pulse.axis] = self.frames_of(pulse, length)
            return jax.ShapeDtypeStruct(tuple(shape), pulse.dtype)

        return [resized(slot.pulse) if slot.pulse else slot.type for slot in self.slots]

    def spell(self, length: int) -> str:
        """Tells where the sizes in the function's own error come from."""
        signals = [(slot, x) for slot, x in zip(self.slots, self.whole(length)) if slot.pulse]
        listed = [
            f"{array_type(x)} as {slot.name} (time on axis {slot.pulse and slot.pulse.axis})"
            for slot, x in signals
        ]
        return f"pulsify called the function with {', '.join(listed)}. Pulse(axis=) says which axis is time."

    def join(self, arrays: Sequence[Any]) -> list[Any]:
        """The arguments, from one array for each slot."""
        rest = iter(arrays)
        return [layout.join((), [next(rest) for _ in slots]) for layout, slots in self._pairs()]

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
        positions = [position for position, kind in enumerate(self.roles) if kind == SHARED]
        if len(arguments) != len(positions):
            raise TypeError(f"prepare takes the {len(positions)} shared argument(s), not {len(arguments)}.")
        prepared = [isinstance(argument, Prepared) for argument in arguments]
        if not any(prepared):
            return [leaf for pair in zip(positions, arguments) for leaf in self.arrays(*pair)]
        if not all(prepared):
            raise TypeError("Pass all that `prepare` returned, or none of it.")
        return arguments[0]

    def checked(self, arrays: Sequence[Any], *, shared: bool, whole: bool = False) -> list[jax.Array]:
        """`arrays` as JAX arrays, if they fit the shared slots, or the others. A signal may be `whole`."""
        slots = [slot for slot in self.slots if (slot.role == SHARED) == shared]
        return [_checked(slot, x, whole) for slot, x in zip(slots, arrays)]

    def _pairs(self) -> list[tuple[Layout, list[Slot]]]:
        return list(zip(self._layouts, self._slots_of))

    def arrays(self, position: int, argument: Any) -> list[Any]:
        """The leaves of one argument that have slots. Raises if the others have changed."""
        expected = self._layouts[position]
        leaves, tree = jax.tree.flatten(argument)
        if tree != expected.tree:
            raise ValueError(
                f"Argument {position} does not have the structure that pulsify was given.\n"
                f"  expected: {expected.tree}\n  given:    {tree}"
            )
        if len(leaves) == len(self._slots_of[position]):
            return leaves
        arrays = []
        for index, (leaf, slot) in enumerate(zip(leaves, expected.slots)):
            if isinstance(slot, str):
                arrays.append(leaf)
            elif leaf is not slot.value and (is_array(leaf) or leaf != slot.value):
                path = jax.tree_util.keystr(jax.tree.leaves_with_path(argument)[index][0])
                raise ValueError(
                    f"Argument {position}{path} is static: it was {slot.value!r} for pulsify and is now "
                    f"{leaf!r}. Call pulsify again to change it. Under jit, pass stream.prepare(...) instead."
                )
        return arrays


def _slot(name: str, kind: str, leaf: Any) -> Slot:
    if (kind == STREAMED) != isinstance(leaf, Pulse) or role(leaf) == PER_LANE:
        raise TypeError(
            f"pulsify: {name} is {leaf!r}. An argument is all Pulses, one PerLane, or has neither in it."
        )
    if kind == STREAMED:
        return Slot(name, kind, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), leaf)
    aval = jax.typeof(leaf)
    return Slot(name, kind, jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type), None)


def _checked(slot: Slot, x: Any, whole: bool) -> jax.Array:
    x, shape = jnp.asarray(x), list(slot.type.shape)
    if whole and slot.pulse and x.ndim == len(shape):
        shape[slot.pulse.axis] = x.shape[slot.pulse.axis]
    # A Python number takes the dtype that it meets, as it would in the function.
    if jax.typeof(x).weak_type and np.can_cast(x.dtype, slot.type.dtype, "same_kind"):
        x = x.astype(slot.type.dtype)
    if x.shape != tuple(shape) or x.dtype != slot.type.dtype:
        expected = array_type(jax.ShapeDtypeStruct(tuple(shape), slot.type.dtype))
        hint = ""
        if x.shape[1:] == tuple(shape) and slot.role != SHARED:
            hint = " For many streams, use stream.lanes or jax.vmap."
        elif (
            slot.pulse and not whole and x.ndim == len(shape) and x.shape[slot.pulse.axis] < slot.pulse.frames
        ):
            hint = " To end a stream, pad its last chunk to a full pulse and pass `length`."
        raise ValueError(f"Expected {expected}, not {array_type(x)}, for {slot.name}.{hint}")
    return x
