"""The attributes of parameters and layers."""

from oarlock.compat.paddle.trainer_config_helpers import attrs as _attrs

Param = ParamAttr = ParameterAttribute = _attrs.ParameterAttribute
Extra = ExtraAttr = ExtraLayerAttribute = _attrs.ExtraLayerAttribute
Hook = HookAttr = HookAttribute = _attrs.HookAttribute
