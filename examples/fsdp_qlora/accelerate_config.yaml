# smrun fills in the hosts, the ranks and the addresses.
distributed_type: FSDP
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  # The first host gathers what is saved. Sharded files would end up on disks that hosts do not share.
  fsdp_state_dict_type: FULL_STATE_DICT
