"""Assignment to each kind of target."""

import ast

from smrun.script.model import Place
from smrun.script.walk import environment
from smrun.script.walk.calls import Calls
from smrun.script.walk.containers import forget_owner, forget_values
from smrun.script.walk.values import (
    Arguments,
    Class,
    Const,
    Instance,
    Items,
    Module,
    Ref,
    Table,
    Value,
    derived,
    join,
    may_be_foreign,
    options,
    path_of,
)


class Assignments(Calls):
    def bind(self, name: str, value: Value) -> None:
        scope = self.scope
        if name in scope.outer:
            while scope.parent and (scope is self.scope or name not in scope.names):
                scope = scope.parent
            value = self.overwrite(scope.names.get(name), value)
        scope.names[name] = value

    def assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name():
                self.bind(target.id, value)
            case ast.Tuple() | ast.List():
                plain = not any(isinstance(part, ast.Starred) for part in target.elts)
                for index, part in enumerate(target.elts):
                    picks = [
                        one.items[index]
                        if plain and isinstance(one, Items) and one.items[index:]
                        else derived(one)
                        for one in options(value)
                    ]
                    self.assign(part, join(picks, value.tags))
            case ast.Starred():
                self.assign(target.value, derived(value))
            case ast.Attribute():
                for owner in options(self.evaluate(target.value)):
                    self._set_attribute(owner, target.attr, value, self.place(target, target.attr))
            case ast.Subscript():
                key = self.evaluate(target.slice)
                for owner in options(self.evaluate(target.value)):
                    self._set_item(owner, key, value, self.place(target))

    def _set_attribute(self, owner: Value, name: str, value: Value, place: Place) -> None:
        if may_be_foreign(owner):
            self.trace.assigned.add(name)
        if isinstance(owner, Instance | Module | Class):
            names = owner.attributes if isinstance(owner, Instance) else owner.scope.names
            names[name] = self.overwrite(names.get(name), value)
        else:
            self.hand_over([value])
        made = owner.call if isinstance(owner, Ref) else owner.made if isinstance(owner, Instance) else None
        if made and path_of(owner) in ("", f"{made.path}()"):
            if entry := made.entry(name):
                made.changed[name] = entry
            self.put(made.changed, name, value, place)
        elif path_of(owner) == "sys":
            self.trace.edits.add(f"sys.{name}")
        elif isinstance(owner, Ref) and not owner.call:
            self.record(f"{owner.path}.{name}=", Arguments([value]), place)

    def _set_item(self, owner: Value, key: Value, value: Value, place: Place) -> None:
        if isinstance(owner, Table):
            forget_owner(owner)
        if path_of(owner) == "os.environ":
            environment.write_variable(self, key, value, place)
        elif isinstance(owner, Table) and isinstance(key, Const):
            self.put(owner.entries, key.value, value, place)
        else:
            self.hand_over([owner, value])
            if isinstance(owner, Table):
                forget_values(owner)
            elif isinstance(owner, Items):
                owner.items, owner.open = [derived(item) for item in owner.items], True
            elif path_of(owner).startswith("sys."):
                self.trace.edits.add(path_of(owner))
