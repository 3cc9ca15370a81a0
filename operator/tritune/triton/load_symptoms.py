"""Why a model does not load when the server and the machine are sound, in the order in which they are looked for."""

from tritune.api.reasons import Reason
from tritune.triton.symptoms import Symptom, any_of

LOAD_SYMPTOMS = (
    Symptom(
        Reason.STORAGE_ACCESS,
        "The server may not use a file",
        "Make the model's files readable by all, or on a cluster set spec.server.securityContext.runAsUser or "
        "supplementalGroups to their owner. A model that writes files must do so under /tmp.",
        # ONNX Runtime gives only the number.
        any_of("Permission denied", r"system error number 13\b"),
    ),
    Symptom(
        Reason.MODEL_LOAD_FAILED,
        "The model's version folder lacks a file",
        "Add it. If it has another name, set default_model_filename in spec.models[].baseConfig. "
        "An ONNX model's external data must lie beside it, under the name that it was exported with.",
        any_of(
            r"failed to stat file \S{0,1000}/\d+/[^/\s]",
            r"unable to find '[^']{0,1000}/\d+/[^']{1,300}' for model",
            "cannot get file size: No such file",
        ),
    ),
    Symptom(
        Reason.STORAGE_ACCESS,
        "The server cannot read the repository",
        "Check the path in spec.repository, and that its files are readable by a user other than their owner.",
        any_of("failed to stat file", "failed to open directory"),
    ),
    Symptom(
        Reason.MODEL_LOAD_FAILED,
        "The TensorRT engine was built for another version or GPU",
        "Rebuild it with the TensorRT of spec.server.image, on the kind of GPU that serves it.",
        any_of(
            "The engine plan file is (?:not compatible|generated on an incompatible device)",
            "Version tag does not match",
        ),
    ),
    Symptom(
        Reason.MODEL_LOAD_FAILED,
        "The model's file is too new for the server's backend",
        "Set spec.server.image to a later release, or export the model for the version that the error names.",
        any_of(
            r"Current official support for domain \S+ is till opset",
            "Unsupported model IR version",
            "maximum supported version for reading is",
        ),
    ),
    Symptom(
        Reason.MODEL_LOAD_FAILED,
        "The PyTorch file is no TorchScript archive",
        "Save a traced or scripted model with torch.jit.save, not with torch.save.",
        any_of("failed locating file constants.pkl", r"file not found: \w+/constants.pkl"),
    ),
    Symptom(
        Reason.MODEL_LOAD_FAILED,
        "A file of the model is a Git LFS pointer, cut short, or of another format",
        "Look at its size. A pointer is a text of about 130 bytes: run `git lfs pull`, and copy the model again. "
        "Otherwise copy it again whole, or export it for this backend.",
        any_of(
            "Protobuf parsing failed|ModelProto does not have a graph",
            "Magic tag does not match",
            "failed finding central directory",
            "Unable to read the model|Unknown model format",
            r"Can't parse \S{1,1000} as (?:binary|text) proto",
            "invalid load key, 'v'|Error while deserializing header|without having git-lfs installed",
        ),
    ),
    Symptom(
        Reason.MODEL_LOAD_FAILED,
        "The server's backend lacks an operator that the model uses",
        "Set spec.server.image to a build that has it, load its library, or export the model without it. "
        "Some operators exist only on a GPU, or only for some data types.",
        any_of(
            "is not a registered function/op|Could not find an implementation for",
            "Cannot deserialize plugin|could not find plugin",
            "Unknown builtin op",
            "Op type not registered",
            "Unsupported primitive of type",
        ),
    ),
    Symptom(
        Reason.NO_GPU,
        "A TensorRT engine runs only on a GPU",
        "Ask for nvidia.com/gpu in spec.server.resources, and use KIND_GPU in the config and space.instanceKind.",
        any_of("TensorRT backend supports only GPU device"),
    ),
    Symptom(
        Reason.INVALID_CONFIG,
        "The backend refuses an option of the config",
        "Correct `parameters`, `optimization` or `instance_group` in config.pbtxt, or the values in space.fields.",
        any_of(
            "failed to convert '[^']{0,200}' to (?:boolean|[a-z ]{1,40} number)",
            "Invalid configuration value provided",
            "unknown (?:Execution Accelerator|parameter) '",
            r"unsupported [\w ]{1,40} '[^']{0,200}' is requested",
            "Execution Accelerator is not supported",
            "expected the parameter '|is not yet supported by openvino backend|backend supports only Kind CPU",
            r"parameter '\w+' must be (?:non-negative|positive) number",
        ),
    ),
    Symptom(
        Reason.BACKEND_MISSING,
        "The server has no TensorFlow backend",
        "NVIDIA's images after 25.02 lack it: set spec.server.image to 25.02 or earlier, or to your own build.",
        any_of("unable to find (?:backend library )?(?:for backend )?'(?:libtriton_)?tensorflow"),
    ),
    Symptom(
        Reason.BACKEND_MISSING,
        "The server lacks the model's backend",
        "Set spec.server.image to an image that has it (for `tritune run`, name such a server with --tritonserver), "
        "or correct `backend` in the config.",
        any_of("unable to find backend library", "unable to find 'libtriton_", "unable to load shared library"),
    ),
    Symptom(
        Reason.MODEL_LOAD_FAILED,
        "The model's version folder lacks its Python file",
        "Add model.py to it, or set default_model_filename in spec.models[].baseConfig.",
        any_of("Python model file not found in"),
    ),
    Symptom(
        Reason.MODEL_NOT_FOUND,
        "The repository has no such model",
        "Check the name, and that spec.repository is the folder that holds the models' folders.",
        any_of("model not found in any model repository"),
    ),
    Symptom(
        Reason.VERSION_MISSING,
        "The model has no version to load",
        "Put its files in a numbered folder, such as MODEL/1/, that its version_policy and spec.models[].version "
        "allow. An ensemble needs one too, though empty.",
        any_of(
            "but the version directory is not present",
            "at least one version must be available",
            "no version is available",
        ),
    ),
    Symptom(
        Reason.INVALID_CONFIG,
        "Triton cannot tell the model's backend",
        "Put the model's file in a numbered folder, such as MODEL/1/model.onnx, "
        "or name the backend in spec.models[].baseConfig.",
        any_of("Could not determine backend for model"),
    ),
    Symptom(
        Reason.INVALID_CONFIG,
        "The model's config is not valid",
        "Correct config.pbtxt, or give a sound one in spec.models[].baseConfig.",
        any_of(
            "Error parsing text-format inference.ModelConfig",
            "Poll failed for model directory",
            "model configuration specifie[sd]",
            "autofill failed for model|unable to autofill for",
            "allowed (?:in|out)puts are: ",
            "ensemble .{0,300}(?:inconsistent (?:data type|shape)|is not used|is not written)",
            "ensemble .{0,200} allows maximum batch size",
            "configuration (?:expects|specified sequence control)",
            "unexpected (?:inference (?:in|out)put|datatype)",
            "does not follow <name>__<index> naming convention",
            "sequence batching (?:control|must|specifies)",
            "graph (?:lower bound )?spec expects",
            "Can not set the specified optimization profile",
        ),
    ),
)
