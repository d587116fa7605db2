"""Connected components of items that are linked by shared keys."""

from collections.abc import Callable, Hashable, Iterable, Sequence


def find_connected_components[T](items: Sequence[T], keys: Callable[[T], Iterable[Hashable]]) -> list[list[T]]:
    """Partition `items` into lists such that items with a common key in `keys(item)` share a list, transitively.

    The order of `items` is preserved within and between the lists.
    """
    parent = list(range(len(items)))

    def find_representative(index: int) -> int:
        while parent[index] != index:
            index = parent[index]
        return index

    first_index_by_key: dict[Hashable, int] = {}
    for index, item in enumerate(items):
        for key in keys(item):
            linked_index = first_index_by_key.setdefault(key, index)
            first, second = sorted((find_representative(index), find_representative(linked_index)))
            parent[second] = first
    components: dict[int, list[T]] = {}
    for index, item in enumerate(items):
        components.setdefault(find_representative(index), []).append(item)
    return list(components.values())
