//! Files in the safetensors format.

use std::fmt;

use oxidnn_core::{invalid, memory, require};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::{DType, Device, Result, Tensor, TensorDesc, View};

const TYPES: [(Dtype, DType); 13] = [
    (Dtype::F32, DType::F32),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F64, DType::F64),
    (Dtype::I8, DType::I8),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::U8, DType::U8),
    (Dtype::U16, DType::U16),
    (Dtype::U32, DType::U32),
    (Dtype::U64, DType::U64),
    (Dtype::F8_E4M3, DType::F8E4M3),
    (Dtype::F8_E5M2, DType::F8E5M2),
];

/// The named tensors in the bytes of a safetensors file, which may be read or mapped. It needs the feature `safetensors`.
///
/// ```
/// use oxidnn::{Device, Safetensors, Tensor};
///
/// let device = Device::auto()?;
/// let weight = Tensor::from_slice(&device, &[2, 2], &[1.0f32, 2.0, 3.0, 4.0])?;
/// let bytes = Safetensors::serialize([("fc.weight", weight.transpose(0, 1)?)])?;
///
/// let file = Safetensors::parse(&bytes)?;
/// assert_eq!(file.names(), ["fc.weight"]);
/// assert_eq!(file.load(&device, "fc.weight")?.to_vec::<f32>()?, [1.0, 3.0, 2.0, 4.0]);
/// # Ok::<(), oxidnn::Error>(())
/// ```
pub struct Safetensors<'a>(SafeTensors<'a>);

impl<'a> Safetensors<'a> {
    /// Checks the header. No tensor is copied yet.
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        require_little_endian()?;
        let refuse = |why| invalid("the bytes", "a safetensors file", format_args!("{} bytes ({why})", bytes.len()));
        SafeTensors::deserialize(bytes).map(Self).map_err(refuse)
    }

    /// The names of its tensors, sorted.
    pub fn names(&self) -> Vec<&str> {
        let mut names = self.0.names();
        names.sort_unstable();
        names
    }

    /// Whether it has a tensor of this name.
    pub fn contains(&self, name: &str) -> bool {
        self.0.tensor(name).is_ok()
    }

    /// A row-major copy of one tensor, in the type that it is stored in.
    pub fn load(&self, device: &Device, name: &str) -> Result<Tensor> {
        let missing = |_| invalid("the tensor's name", format_args!("one of the file's {}", self.0.len()), name);
        let stored = self.0.tensor(name).map_err(missing)?;
        let Some(&(_, dtype)) = TYPES.iter().find(|(theirs, _)| *theirs == stored.dtype()) else {
            let expected = format_args!("one of {}", DType::NAMES.join(", "));
            return Err(invalid(format_args!("the type of {name}"), expected, stored.dtype()));
        };
        Tensor::from_bytes(device, &TensorDesc::new(dtype, stored.shape())?, stored.data())
    }

    /// The bytes of a file that holds these tensors, each under a name of its own.
    pub fn serialize<'b>(tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Into<View<'b>>)>) -> Result<Vec<u8>> {
        require_little_endian()?;
        let mut copies = std::collections::BTreeMap::new();
        for (name, tensor) in tensors {
            let name = name.as_ref();
            let tensor = tensor.into();
            let is_free = name != "__metadata__" && !copies.contains_key(name);
            require(is_free, "a tensor's name", "given once, and not the format's own __metadata__", name)?;
            copies.insert(name.to_owned(), (tensor, tensor.to_bytes()?));
        }
        // The format's library allocates the file as a plain vector, which would abort if memory ran out.
        memory::ensure_room(copies.values().map(|(_, bytes)| bytes.len()).sum())?;

        let refuse = |why| invalid("the tensors", "ones that a safetensors file can hold", why);
        let mut views = Vec::new();
        for (name, (tensor, bytes)) in &copies {
            let Some(&(dtype, _)) = TYPES.iter().find(|(_, ours)| *ours == tensor.dtype()) else {
                return Err(invalid(format_args!("the type of {name}"), "one that the format has", tensor.dtype()));
            };
            views.push((name, TensorView::new(dtype, tensor.shape().to_vec(), bytes).map_err(refuse)?));
        }
        safetensors::serialize(views, None).map_err(refuse)
    }
}

/// The format stores its elements so, and they are copied as they are.
fn require_little_endian() -> Result<()> {
    require(cfg!(target_endian = "little"), "the host of a safetensors file", "little-endian", "a big-endian one")
}

impl fmt::Debug for Safetensors<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Safetensors").field(&self.names()).finish()
    }
}
