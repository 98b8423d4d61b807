# Moves PyTorch 2.6's tests of FSDP2 and of functional collectives from CUDA to the CPU.
/@skip_if_lt_x_gpu/d
/@requires_nccl/d
/torch\.cuda\.set_device/d
s/torch\.cuda\.device_count()/4/
s/torch\.cuda\.current_device()/"cpu"/
s/f\?"cuda\(:[^"]*\)\?"/"cpu"/g
s/\.cuda()/.cpu()/g
s/backend="nccl"/backend="gloo"/
s/device_ids=\[self\.rank\]/device_ids=None/

# Later wheels renamed the first helper. The second is in a folder that is not unpacked.
s/test_compiled_fsdp/compiled_fsdp_test/
/^AOTIRunnerUtil = /d
