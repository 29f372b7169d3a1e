"""A Griffe extension: Griffe shows a doctest as code only under the title "Examples"."""

import re

import griffe


class PluralExamples(griffe.Extension):
    def on_instance(self, *, obj, **kwargs):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
