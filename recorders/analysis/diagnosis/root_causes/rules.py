"""The table that maps an error's text to a root cause.

Rules are tried in order, and the first that matches decides, so a narrow rule stands before the
wide one that it corrects. A pattern is searched in `Type: message`, without regard to case, and
without a line's `[rank0]:` or an exception's module. The comment above a rule names the tools that
print its words.
"""

from __future__ import annotations

from dataclasses import dataclass

from recorders.analysis.diagnosis.evidence import Strength
from recorders.summary.findings import RootCause


@dataclass(frozen=True)
class Rule:
    """Words in an error, and what they mean. The other fields are those of a `Clue`."""

    root_cause: RootCause
    #: Regular expressions, one of which must match.
    patterns: tuple[str, ...]
    strength: Strength
    blames_host: bool
    is_permanent: bool


def _rule(
    root_cause: RootCause,
    *patterns: str,
    strength: Strength = Strength.DIRECT,
    blames_host: bool = False,
    is_permanent: bool = False,
) -> Rule:
    return Rule(root_cause, patterns, strength, blames_host, is_permanent)


RULES = (
    # The CUDA runtime, NVML, the NVIDIA kernel driver and ROCm. These Xids ask for a GPU reset or a
    # reboot in NVIDIA's catalogue.
    _rule(
        "gpu_hardware",
        r"uncorrectable ECC|ECC.?uncorrectable|uncontained ECC|double.bit (ECC|error)",
        r"fallen off the bus|GPU.?is.?lost|GPU requires reset",
        r"Xid (\([^)]*\): )?(48|62|64|74|79|95|109|110|119|120|140|143)\b|row.remap\w* fail",
        r"unable to determine the device handle|Uncorrectable hardware error",
        r"\bXid(:| error:?| errors?=) ?(48|62|64|74|79|95|109|110|119|120|140|143)\b",
        r"NV(ML)?_ERR(OR)?_RESET_?REQUIRED",
        blames_host=True,
    ),
    # CUDA, ROCm, TPUs and Megatron's reruns. The GPU that reports these may be healthy: one broken
    # NVLink fails every host of its domain.
    _rule(
        "gpu_hardware",
        r"NVLink.?Uncorrectable|CUDA_ERROR_CONTAINED|Xid .{0,30}\b14[4-9], \w+ Fatal",
        r"Possible (transient|persistent) error!|invalid access of peer GPU memory",
        r"HW Exception by GPU|GPU Hang|Xid \S* ?94\b|\bECC error|NVLink (error|fail)",
        r"uncorrectable (\w+ ){0,2}error|GSP RPC|RmInitAdapter failed|amdgpu.{0,40}GPU reset",
        r"\bICI\b.{0,60}(link|error|fail)|SLICE_FAILURE_(CHIP|HW)|HBM (parity|ECC)",
        r"silent data corr",
        strength=Strength.LIKELY,
    ),
    # PyTorch's allocator, given a length that a failed or mismatched collective never filled in.
    _rule("peer_lost", r"allocate more than 1 ?EB", strength=Strength.SYMPTOM),
    # libibverbs says "Cannot allocate memory" when the limit on locked memory is too low.
    _rule("environment", r"ibv_(reg_mr|create_[cq][qp])\w* failed.{0,40}cannot allocate memory"),
    # The dynamic loader, when the file server that holds a library is away.
    _rule(
        "storage", r"(shared object file|read file data): (input/output error|stale (NFS )?file)"
    ),
    # Triton, whose shared memory is the GPU's, and is set by a kernel's block sizes.
    _rule("user_code", r"out of resource: shared memory", strength=Strength.LIKELY),
    # NCCL, PyTorch's data loader and libshm. Shared memory is the host's memory.
    _rule(
        "host_out_of_memory",
        r"insufficient shared memory|out of shared memory|creating shared memory segment",
        r"unable to (write to file|mmap \d+ bytes from file) </?torch_(?!.*too many open files)",
        r"unable to allocate shared memory|(/dev/shm|nccl|</torch_).{0,400}no space left",
        r"DataLoader worker .{0,40}killed by signal: Bus error|failed to extend /dev/shm",
        r"no space left.{0,40}(/dev/shm|/torch_|/psm_)|failed to create shared memory file",
        r"Couldn't allocate shared memory|attaching to shared memory segment",
    ),
    # PyTorch's CPU allocator, NumPy, Arrow, C++, libc, Ray, Linux, Slurm and Kubernetes.
    _rule(
        "host_out_of_memory",
        r"DefaultCPUAllocator|^(_?Array|Arrow)?MemoryError|std::bad_alloc(?!.{0,80}cuda)",
        r"cannot allocate memory(?! in static TLS)|unable to allocate .{0,20} for an array",
        r"running low on memory|killed due to memory pressure|low on resource: memory|oom.?kill",
        r"out of memory: kill|cgroup out.of.memory|exceeded .{0,12}memory limit",
        r"task \d+: Out Of Memory|State=OUT_OF_MEMORY|TERM_MEMLIMIT|ray\.exceptions\.OutOfMemory",
        r"ObjectStoreFullError|(m|re)alloc of size \d+ failed",
        r"failed to (malloc|CUDA host alloc) \d|memory allocation of \d+ bytes failed",
        r"Out of memory allocating \d+ bytes\.|C10 Out of Memory|Java heap space",
        r"cannot allocate memory for thread-local",
    ),
    # PyTorch, the CUDA runtime, NCCL, XLA and TensorFlow.
    _rule(
        "gpu_out_of_memory",
        r"\b(CUDA|HIP|XPU|NPU|MPS backend|GPU)\b.{0,40}out.of.memory|CUDA_ERROR_OUT_OF_MEMORY",
        r"CUDNN_STATUS_ALLOC_FAILED|hipErrorOutOfMemory|out of memory while trying to allocate",
        r"^(torch\.(cuda\.)?)?OutOfMemoryError|cudaErrorMemoryAllocation|failed to CUDA calloc",
        r"RESOURCE.?EXHAUSTED.{0,200}(memory|allocat|hbm)|OOM when allocating|memory space hbm",
        r"Allocator \(GPU.{0,40}ran out of memory|failed to CUDA malloc",
        r"No executable batch size found|Evaluation hit an out-of-memory|exceeded hbm capacity",
        r"Error allocating device buffer|HSA_STATUS_ERROR_OUT_OF_RESOURCES|OUT_OF_DEVICE_MEMORY",
        r"No available memory for the cache blocks",
    ),
    # cuBLAS fails to allocate both when memory is short and after an earlier fault. A launch fails
    # on a bad pointer as well as on a bad GPU.
    _rule(
        "unknown",
        r"CUBLAS_STATUS_(ALLOC_FAILED|NOT_INITIALIZED)|unspecified launch failure",
        strength=Strength.FACT,
    ),
    # PyTorch's data loader, whose workers are most often killed for memory.
    _rule(
        "host_out_of_memory",
        r"DataLoader worker .{0,40}killed by signal: Killed",
        strength=Strength.LIKELY,
    ),
    # Ray names a preemption only when the node announced it.
    _rule("preempted", r"node (was|is|has been) preempted|DRAIN_NODE_REASON_PREEMPTION"),
    # Slurm, Kubernetes and Ray.
    _rule(
        "host_lost",
        r"due to node failure|NODE_FAIL|NodeDiedError|node .{0,80}marked (as )?dead",
        r"node (has )?died|node was terminated|NodeLost|NodeNotReady|Node failure on \S",
        r"node .{0,40}not responding|LocalRayletDied|missed too many heartbeats",
        r"node (it was running on|running it) .{0,20}(died|dead)|DeletionByTaintManager",
        r"lost communication with a remote daemon",
    ),
    # JAX's coordination service says "preempted" whatever happened to the peer.
    _rule(
        "peer_lost",
        r"heartbeat timeout|stopped sending heartbeats|coordination.?service",
        r"another task (died|in the job)|other tasks? (have|has) died|the tasks have crashed",
        r"Leader incarnation ID mismatch|Barrier timed out\. Id|leader task was preempted/died",
        r"Terminating process because the JAX distributed service|different device incarnation",
        r"may be due to a preemption in a connected worker",
        strength=Strength.SYMPTOM,
    ),
    # Slurm, Kubernetes and the clouds' notices.
    _rule(
        "preempted",
        r"due to (preemption|time limit|job requeue)|\bpreempted\b|preemption notice",
        r"spot instance (interruption|termination)|maintenance event|PreemptionByScheduler",
        r"imminent node shutdown|EvictionByEvictionAPI|SpotInterrupt|Preempted(Error|Exception)",
        r"(spot|preemptible) (\w+ ){0,2}(reclaimed|terminated|evicted)|MaxRuntimeExceeded",
        r"TERM_(RUNLIMIT|PREEMPT)|walltime \d+ exceeded|this job is timed.out",
        r"was active longer than (the )?specified deadline|Job not requeued because: timed.out",
    ),
    # Python, the dynamic loader and the CUDA runtime: the software cannot run here.
    _rule(
        "environment",
        r"^(ModuleNotFound|Import)Error|no module named|undefined symbol",
        r"cannot open shared object file|GLIBC(XX)?_[\d.]+. not found|not compiled with CUDA",
        r"no kernel image is available|PTX was compiled with an unsupported",
        r"driver version is insufficient|driver on your system is too old|CXXABI_[\d.]+. not found",
        r"package doesn't have (NCCL|MPI) built in|invalid device function",
        is_permanent=True,
    ),
    # CUDA, NVML, cuDNN, JAX, compilers, libc and c10d: one host, or one start, may be at fault.
    _rule(
        "environment",
        r"no NVIDIA driver|no CUDA GPUs are available|no CUDA-capable device|forward compatibility",
        r"driver/library version mismatch|unsupported display driver|system not yet initialized",
        r"CUDA(-capable)? .{0,20}busy or unavailable|CUDA driver initialization failed",
        r"cuDNN version incompatib|CUDNN_STATUS_SUBLIBRARY|unable to initialize backend",
        r"CUDA version .{0,60}(mismatch|does not match)|different CUDA (major )?versions|CUDA_HOME",
        r"error building extension|ninja is required|(find|working) C(\+\+)? compiler",
        r"address already in use|EADDRINUSE|too many open files|received 0 items of ancdata",
        r"can't start new thread|numpy\.dtype size changed|in static TLS block",
        r"no socket interface found|environment variable \w+ expected|NoCredentialsError",
        r"DefaultCredentialsError|^PermissionError|permission denied|AccessDenied",
        r"TPU is already in use|CUDA unknown error.{0,80}set up environment|CUDA_ERROR_NO_DEVICE",
        r"DNN library initialization failed|CUDA (Setup|initialization).{0,20}(failed|error)",
        r"peer access is not supported|Unable to find address for|libdevice not found",
        r"(CUDA|amdsmi) driver can't be loaded|ROCM_HOME|nvcc not found",
        r"failed to open libnvidia-ml|No supported gpu backend|accelerator is not available",
        r"No (HIP|XPU) GPUs|No visible GPU|Mismatched NCCL version|Driver version found is",
        r"minimum required version by CUDA|NET/Socket : no (usable listening )?interface",
        r"no device found matching|nvmlInit\w*\(\) failed|NVLS\) Multicast memory|fabric ?manager",
        r"PTX JIT comp|ptxas.{0,60}(fatal|too old|not found)|Loaded runtime CuDNN library",
        r"Could not (load|locate) (dynamic )?library|Unsupported gpu arch|InvalidCxxCompiler",
        r"CppCompileError|Python\.h: No such file|Triton (is|installation) |jaxlib (is )?version",
        r"libtpu.{0,60}(not found|too old|lockfile)|TPU initialization failed",
        r"operator \S+ does not exist|compiled using NumPy 1",
        r"is not compatible with the current PyTorch|pthread_create.{0,20}failed",
        r"thread creation failed|fork.{0,20}temporarily unavailable|ExpiredToken",
        r"InvalidAccessKeyId|SignatureDoesNotMatch|GatedRepoError|PartialCredentials",
        r"40[13] (Client Error|Forbidden|Unauthorized)|CERTIFICATE_VERIFY_FAILED",
        r"RuntimeEnvSetupError|invalid value for --gpu-architecture|failed to open libnvrtc",
        r"Cuda failure (\d+ )?'initialization error|CUDA_ERROR_(SYSTEM_|UNSUPPORTED_PTX|STUB_)",
    ),
    # libc, checkpoint files, TensorStore, DeepSpeed, Arrow and object stores.
    _rule(
        "storage",
        r"Error (writing|reading|opening) .{0,400}tensorstore/kvstore|^OSError: \[Errno 14\]",
        r"checkpoint file is corrupt|S3UploadFailedError|AWS Error (NETWORK|SLOW|INTERNAL|SERVICE)",
        r"no space left on device|disk quota exceeded|input/output error|stale (NFS )?file handle",
        r"read-only file system|transport endpoint shutdown|not enough (free )?disk space",
        r"^OSError.{0,20}transport endpoint is not connected|os error (5|28|122)\b",
        r"PytorchStream(Writer|Reader) failed|unexpected pos \d+ vs|file write failed",
        r"errno (5|28|30|116|122)\b|basic_ios::clear|UnpicklingError.{0,40}(truncated|load key)",
        r"error while deserializing header|\bSlowDown\b|reduce your request rate",
        r"when calling the \w*(Object|Part|Upload)\w* operation(?!: (not found|the specified key))",
        r"remote I/O error|structure needs cleaning|no locks available|unable to lock file",
        r"errno (70|108|117|121)\b|OutOfDiskError|low on resource: ephemeral",
        r"ephemeral local storage|Invalid magic number; corrupt|not enough space on the disk",
        r"LustreError|FlexibleChecksumError|storage\.googleapis\.com.{0,200}\b(429|50[0-4])\b",
        r"\b(429|50[0-4])\b.{0,40}storage\.googleapis|(gcsfs|s3fs).{0,60}\b(429|50[0-4])\b",
        r"Unable to (synchronously )?open file \(truncated|unexpected EOF, expected \d+ more bytes",
        r"storage has wrong (byte )?size|file not fully covered|negative seek value",
    ),
    # NCCL's InfiniBand and socket transports, libfabric, UCX, libc and resolvers.
    _rule(
        "network",
        r"NET/(IB|OFI).{0,200}(error|fail|completion)|IBV_WC_\w+_ERR|ibv_\w+ failed",
        r"transport retry count|no route to host|network is (unreachable|down)",
        r"name or service not known|failure in name resolution|NameResolutionError|gaierror",
        r"socket(Start|Poll)Connect.{0,120}(timed out|failed)|connectFullMesh failed",
        r"NET/IB.{0,80}(async event|port error)|software caused connection abort",
        r"NET/IB.{0,80}async fatal event|connect to \S+ (failed|returned)",
        r"exceeded error retry count|UCX +ERROR.{0,120}(retry|timeout|unreachable)",
        r"communicator encountered a fatal error|ClientConnectorDNSError|getaddrinfo failed",
        r"host is (down|unreachable)|mlx5.{0,80}link down",
    ),
    # PyTorch's anomaly mode and clipping, DeepSpeed, Megatron, JAX, TensorFlow and users' checks.
    _rule(
        "numerical",
        r"(training|model|loss) (has )?diverged|returned nan values|non-?finite",
        r"loss scale (already )?at minimum|minimum loss scale|^FloatingPointError",
        r"invalid value \((nan|inf)\)|contains either .inf., .nan.",
        r"\b(loss|grad\w*|logits?|norm|tensor)\b[^\n]{0,40}\b(nans?|inf|infinite|not finite)\b",
        r"\b(nans?|inf)\b[^\n]{0,30}\b(loss|grad\w*|detected|encountered|values)\b",
        r"constraint Real\(\), but found invalid|parameter (loc|scale|logits|probs) has invalid",
        r"\b(is|are) not finite|elements of std >= 0|reducing loss scale to 0\.0$|math range error",
        r"found invalid values.{0,200}\bnan\b|not positive.definite|failed to converge",
        r"contains? (\w+ )?(nans?|infs?|infinity)\b|\bnans? (or|and|/) ?inf|\binf (or|and|/) ?nan",
        r"convert float (NaN|infinity)|invalid numeric entries|input_val >= zero|loss.{0,20}explod",
        r"\b(nans?|inf) (in|found in)\b|NanLossDuringTraining|matrix is singular|singular matrix",
    ),
    # Pillow, libjpeg, codecs, Arrow, TFRecord, archives and audio decoders.
    _rule(
        "data",
        r"UnidentifiedImageError|cannot identify image|image file is truncated|broken data stream",
        r"DecompressionBomb|corrupt(ed)? (JPEG|record)|truncated record|DataLossError|ArrowInvalid",
        r"parquet magic bytes|DatasetGenerationError|error tokenizing data|BadGzipFile",
        r"compressed file ended|unexpected end of data|moov atom not found",
        r"invalid data found when processing input|LibsndfileError|BadZipFile|CRC check failed",
        r"decompressing data|tarfile\.ReadError|ZSTD.{0,30}(error|corrupt)|couldn't cast array",
        r"failed to (decode|open the input|load audio)|unknown image file format|invalid JPEG",
        r"premature end of JPEG|not a JPEG file|broken PNG|unrecognized data stream|libpng error",
        r"TruncatedHeaderError|InvalidHeaderError|EmptyDatasetError|NonMatching(Splits|Checksum)",
        r"num_samples=0|dataset is empty|no valid file for the classes|Found 0 (files|images)",
        r"JSON parse error|CSV parse error|deserialize thrift|DatasetGenerationCastError",
        r"DECORDError|!_src\.empty\(\)|Error opening .{0,200}(format not recogni|unknown format)",
        r"Can't parse serial|file could not be opened successfully|No data left in file",
    ),
    # PyTorch's distributed checks, NCCL and gloo: the ranks do not run the same program.
    _rule(
        "user_code",
        r"mismatch between collectives|expected to have finished reduction|marked as ready twice",
        r"expected to mark a variable ready only once|DDP expects same model",
        r"op\.preamble\.length <= op\.nbytes|invalid device ordinal|duplicate GPU detected",
        r"message truncated ?: receiv|Multiple Ranks are using the same GPU|has already checked in",
        r"ncclInvalidUsage|Detected mismatch between|params\[\d+\] in this process with sizes",
    ),
    # NCCL, gloo and c10d, when another rank failed, hung or never came.
    _rule(
        "peer_lost",
        r"caused by a remote worker crashing|RayActorError|collective operation timeout",
        r"WorkNCCL.{0,200}timing out|ncclRemoteError|remote process exited",
        r"communicator was aborted|(closed|reset) by remote peer",
        r"(gloo|nccl|c10d|tcpstore|barrier|rendezvous|DistStoreError|DistNetworkError).{0,300}"
        r"(timed? ?out|(closed|reset) by peer|broken pipe|read error|connection (\w+ ){0,2}closed)",
        r"connection closed by peer|waiting for clients|failed to pass monitoredBarrier",
        r"Rendezvous(Timeout|Connection|Closed)Error|watchdog got stuck",
        r"Some NCCL operations have failed or timed out|Application timeout caused pair closure",
        r"Timed out waiting \d+ms for (send|recv)|Connection was likely closed|Socket Timeout",
        r"dump signal (from|due to)|heartbeat monitor|ActorDiedError|Horovod has been shut down",
        r"store->get\(.{0,40}got error|wait timeout after \d+ms|client socket has timed out",
        r"client socket has failed to connect|failed to recv, got 0 bytes|detected by watchdog",
        strength=Strength.SYMPTOM,
    ),
    # Python: the program cannot be compiled.
    _rule("user_code", r"^(Syntax|Indentation|Tab)Error", is_permanent=True),
    # Transformers, Accelerate, DeepSpeed and Megatron, about a missing or mismatched package.
    _rule(
        "environment",
        r"(PyTorch|HIP) version mismatch|not being installed|make sure it is installed",
        r"not supported (in your|for PyTorch) version|module is required|pip install",
        r"to be installed|is not installed|requires? [\w-]+ ?[>=]=|PackageNotFoundError",
        r"module '(torch|numpy|jax|jaxlib|tensorflow|keras|transformers|triton|PIL|cv2|distutils)"
        r"[\w.]*' has no attribute|Descriptors cannot (not )?be created directly",
        r"No such file or directory: '(\S*/)?(nvcc|ninja|gcc|g\+\+|ptxas|ldconfig|nvidia-smi)'",
        r"only support(s|ed on) (CUDA|Ampere|Hopper|sm_?\d)|requires? .{0,30}compute capability",
        r"(device|setup|GPU) does(n't| not) support (bf|bfloat)16|No such file.{0,20}'ffmpeg",
        strength=Strength.LIKELY,
    ),
    # cuDNN finds no algorithm when none has room for its workspace. On a MIG slice, PyTorch's
    # allocator fails an assertion as it tries to report that memory is short.
    _rule(
        "gpu_out_of_memory",
        r"Unable to find a valid cuDNN algorithm|NVML_SUCCESS == r.{0,120}CUDACachingAllocator",
        strength=Strength.LIKELY,
    ),
    # PyTorch and JAX: shapes, types, devices, indices and autograd.
    _rule(
        "user_code",
        r"shapes cannot be multiplied|shape '.{0,80}' is invalid|size mismatch|must match the size",
        r"sizes of tensors must match|incompatible shapes|to be on the same device",
        r"expected .{0,40}(scalar type|dtype)|must have the same dtype|should be the same",
        r"modified by an inplace operation|backward through the graph a second",
        r"does not require grad|does not match the number of|dimension out of range",
        r"target \d+ is out of bounds|t >= 0 && t < n_classes|stack expects each tensor",
        r"process group has not been initialized|equal size|current process has finished its boot",
        r"loading state_dict|device-side assert triggered|srcIndex < srcSelectDimSize",
        r"index out of (range|bounds)|Tracer\w*Error|ConcretizationTypeError|to have \d+ channels",
        r"re-initialize CUDA in forked|attempting to unscale FP16|can't pickle|not implemented for",
        r"weights only load failed|unrecognized arguments|the following arguments are required",
        r"MisconfigurationException|HFValidationError|not a valid model identifier",
        r"Config(Attribute|Key|Composition)(Error|Exception)|KeyReuseError|Array has been deleted",
        r"Buffer has been deleted|view size is not compatible|can't convert \S+ device type tensor",
        r"Can't call numpy\(\) on|a leaf Variable that requires|grad can be implicitly created",
        r"Boolean value of Tensor|Trying to resize storage",
        r"Input type .{0,80}and (weight|bias) type|Found dtype \w+ but expected",
        r"must be divisible by|No inf checks were recorded|PicklingError",
        r"Recomputed values for the following tensors|changed size during iteration",
        r"can only be called in training mode|No rendezvous handler for",
        r"does not broadcast with|number of dimensions in the tensor|Parent directory \S+ does not",
        r"python[\d.]*: can't open file",
        strength=Strength.LIKELY,
    ),
    # The CUDA runtime and ROCm, about a kernel's bad pointer. NVIDIA's catalogue puts these down to
    # the program, and an Xid or an ECC count that says otherwise is a stronger clue.
    _rule(
        "user_code",
        r"illegal memory access|CUDA_ERROR_ILLEGAL_ADDRESS|CUDA error: misaligned address",
        r"invalid configuration argument|Memory access fault by GPU",
        strength=Strength.LIKELY,
    ),
    # HTTP clients and sockets.
    _rule(
        "network",
        r"max retries exceeded|^(Read|Connect)Timeout|EndpointConnectionError|^SSLError",
        r"IncompleteRead|ChunkedEncodingError|RemoteDisconnected|Connect(ion)?TimeoutError",
        r"ReadTimeoutError|ServerDisconnectedError|ClientConnectorError|ClientPayloadError",
        r"ResponseStreamingError|ConnectionClosedError|Connection (aborted|broken)",
        r"couldn't connect to '|specific connection error|Consistency check failed|^URLError",
        r"50[0234] Server Error|429 Client Error|failed to connect to all addresses",
        r"^(FSTimeout|Connect|RemoteProtocol|Proxy)Error|HTTP Error (429|50[0234])|read timed out",
        strength=Strength.LIKELY,
    ),
    # pickle, on a file that was cut short.
    _rule("storage", r"^EOFError: Ran out of input", strength=Strength.LIKELY),
    # Python's decoders, and a sample that is not there. OpenCV reads a bad image as None.
    _rule(
        "data",
        r"in DataLoader worker process.*'NoneType' object (has no attribute 'shape'|is not subscr)",
        r"^(UnicodeDecode|JSONDecode)Error|could not convert string to float",
        r"no such file[^\n]*\.(jpe?g|png|tiff?|wav|flac|mp[34]|parquet|arrow|tfrecords?|jsonl)\b",
        strength=Strength.LIKELY,
    ),
    # PyTorch's operators raise RuntimeError for thousands of checks on their arguments. These state
    # a demand on a tensor, and do not come from a device, a collective or PyTorch's own assertions.
    _rule(
        "user_code",
        r"^RuntimeError: (?![^\n]*(CUDA error|cuDNN|cuBLAS|NCCL|gloo|INTERNAL|worker|thread))"
        r"(?=[^\n]*\b(expect(s|ed)|must|should|only|can't|cannot|invalid|out of range|too small)\b)"
        r"[^\n]*?(\b(tensors?|dim(ension)?s?|shapes?|sizes?|d?type|elements|index|\d-?D)\b|num_cl)",
        strength=Strength.LIKELY,
    ),
)

#: Python's own exceptions for a mistake in a program. Programs also catch these as a matter of
#: course, so any other rule that is as strong goes first, wherever in the chain it matches.
BUILT_IN_ERRORS = _rule(
    "user_code",
    r"^(Key|Index|Type|Value|Attribute|Name|UnboundLocal|Assertion|ZeroDivision)Error",
    r"^(NotImplemented|Recursion)Error",
    strength=Strength.LIKELY,
)

#: Ray, Monarch, PyTorch's RPC and its distributed checkpoints raise another process's error with
#: these words. The fault is then on that process's host, which the text does not reliably name.
RELAYED = (
    r"RayTaskError|\bray::|TrainingFailedError|WorkerGroupError|\bActorError|On WorkerInfo\(|"
    r"CheckpointException|RemoteError: |_InactiveRpcError"
)

#: Advice that tools append to every error of a family. It says nothing about this one.
BOILERPLATE = (
    r"Compile with .TORCH_USE_CUDA_DSA. to enable device-side assertions\.?",
    r"CUDA kernel errors might be asynchronously reported[^\n]*",
    r"(There are some potential root causes|Some common causes include:)[^\n]*",
    r"\(OOM, preempted node, etc\.\)|This can happen if the node was preempted[^.]*",
)

#: The program's own names and source lines, which may hold any word.
QUOTED_CODE = (
    r"(?<=KeyError: )'\w+'|(?<=name )'\w+'(?= is not defined)",
    r"((?<=has no attribute )|(?<=argument )|(?<=argument: ))'(?!shape')\w+'",
    r'(?m)^ *File "[^\n]*", line \d+[^\n]*(\n {4}[^\n]*)*',
)
