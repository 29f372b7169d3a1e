"""The types of a sample's fields, under all the names that Paddle has for them."""

from oarlock.topology import data_type as _ours
from oarlock.topology.data_type import InputType as InputType

dense_vector = dense_array = dense_slot = _ours.dense_vector
dense_vector_sequence = _ours.dense_vector_sequence
dense_vector_sub_sequence = _ours.dense_vector_sub_sequence
integer_value = index_slot = _ours.integer_value
integer_value_sequence = integer_sequence = _ours.integer_value_sequence
integer_value_sub_sequence = _ours.integer_value_sub_sequence
sparse_binary_vector = sparse_non_value_slot = _ours.sparse_binary_vector
sparse_binary_vector_sequence = _ours.sparse_binary_vector_sequence
sparse_binary_vector_sub_sequence = _ours.sparse_binary_vector_sub_sequence
sparse_float_vector = sparse_vector = sparse_value_slot = _ours.sparse_float_vector
sparse_float_vector_sequence = sparse_vector_sequence = _ours.sparse_float_vector_sequence
sparse_float_vector_sub_sequence = _ours.sparse_float_vector_sub_sequence
sparse_vector_sub_sequence = _ours.sparse_float_vector_sub_sequence
