//! Tensors in memory that something else owns.

use std::ffi::c_void;
use std::fmt;

use oxidnn_core::device::{Address, Buffer};
use oxidnn_core::plan::{HostCopy, TensorRef};
use oxidnn_core::require;
use oxidnn_core::tensor::Walk;

use crate::{Device, Element, Result, Tensor, TensorDesc};

/// What both kinds of view hold.
#[derive(Clone, Copy)]
pub(crate) struct Raw<'a> {
    pub device: &'a Device,
    pub desc: TensorDesc,
    pub address: Address,
    /// If the memory is ours, and so has its streams ordered for it.
    pub owner: Option<&'a Buffer>,
}

impl<'a> Raw<'a> {
    fn foreign(device: &'a Device, desc: &TensorDesc, address: Address) -> Result<Self> {
        let usable = desc.is_empty() || (address != Address::NULL && address.0.is_multiple_of(desc.dtype().size()));
        require(usable, "a tensor's address", "aligned for its type and not null", format_args!("{:#x}", address.0))?;
        Ok(Self { device, desc: desc.aligned_to(address.0), address, owner: None })
    }

    fn on_host<T: Element>(device: &'a Device, desc: &TensorDesc, data: Address, length: usize) -> Result<Self> {
        require(!device.is_gpu(), "the device of a host slice", "the CPU", device.name())?;
        Self::foreign(device, &TensorDesc::new(T::DTYPE, &[length])?, data)?.part(desc, 0)
    }

    pub fn part(self, desc: &TensorDesc, offset: usize) -> Result<Self> {
        require(desc.dtype() == self.desc.dtype(), "the view's type", self.desc.dtype(), desc.dtype())?;
        let size = desc.dtype().size();
        let end = offset.saturating_add(desc.span_bytes() / size);
        let length = self.desc.span_bytes() / size;
        require(end <= length, "the view's end", format_args!("within the {length} elements that it looks into"), end)?;
        let address = self.address.plus(offset * size);
        Ok(Self { desc: desc.aligned_to(address.0), address, ..self })
    }
}

impl<'a> From<Raw<'a>> for TensorRef<'a> {
    fn from(Raw { device, desc, address, owner }: Raw<'a>) -> Self {
        Self { device: device.core().name(), desc, address, owner }
    }
}

impl fmt::Debug for Raw<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.desc, self.device.name())
    }
}

/// A tensor to read. `&Tensor` converts into one.
///
/// It cannot outlive the memory that it looks into:
///
/// ```compile_fail,E0505
/// # fn late(x: oxidnn::Tensor) {
/// let view = oxidnn::View::from(&x);
/// drop(x);
/// let values = view.to_vec::<f32>();
/// # }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct View<'a>(pub(crate) Raw<'a>);

impl<'a> View<'a> {
    /// Views a host slice, without copying. The device must be the CPU.
    pub fn from_slice<T: Element>(device: &'a Device, desc: &TensorDesc, data: &'a [T]) -> Result<Self> {
        Raw::on_host::<T>(device, desc, data.as_ptr().into(), data.len()).map(Self)
    }

    /// Views memory of the device that the caller owns.
    ///
    /// # Safety
    /// `data` must be readable for the whole span of `desc`, and stay so and unchanged until all work that is given
    /// this view is done. Ordering that work after earlier writes is up to the caller.
    pub unsafe fn from_raw(device: &'a Device, desc: &TensorDesc, data: *const c_void) -> Result<Self> {
        Raw::foreign(device, desc, data.into()).map(Self)
    }

    /// Its type, shape and strides, with the alignment that its address really has.
    pub fn desc(&self) -> &TensorDesc {
        &self.0.desc
    }

    /// The device that holds it.
    pub fn device(&self) -> &'a Device {
        self.0.device
    }

    /// The address of its first element, for another library to read.
    ///
    /// oxidnn knows nothing of uses through it. On a GPU, ordering them after queued work, and finishing them before the
    /// tensor is written or dropped, is up to the caller.
    pub fn as_raw(&self) -> *const c_void {
        self.0.address.cast()
    }

    /// The elements in row-major order, whatever the strides. It waits for the work that writes them.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let Raw { device, desc, address, owner } = &self.0;
        require(T::DTYPE == desc.dtype(), "the type asked for", desc.dtype(), T::DTYPE)?;
        let mut elements = oxidnn_core::memory::with_capacity(desc.len())?;
        owner.iter().try_for_each(|buffer| buffer.before_read(&device.stream().0))?;
        // SAFETY: a view's span is initialised, and nothing writes it while the view is borrowed.
        let copy = unsafe { HostCopy::new(&device.stream().0, desc, *address)? };
        let row_major = Vec::from_iter(0..desc.rank());
        Walk::in_order(desc, &row_major).for_each(0..desc.len(), |offset| {
            elements.push(bytemuck::pod_read_unaligned(&copy.bytes()[offset * size_of::<T>()..][..size_of::<T>()]));
        });
        Ok(elements)
    }
}

impl<'a> From<&'a Tensor> for View<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self(tensor.raw())
    }
}

/// A tensor to write. `&mut Tensor` converts into one.
#[derive(Debug)]
pub struct ViewMut<'a>(pub(crate) Raw<'a>);

impl<'a> ViewMut<'a> {
    /// Views a host slice, without copying. The device must be the CPU.
    pub fn from_slice<T: Element>(device: &'a Device, desc: &TensorDesc, data: &'a mut [T]) -> Result<Self> {
        Raw::on_host::<T>(device, desc, data.as_mut_ptr().into(), data.len()).map(Self)
    }

    /// Views memory of the device that the caller owns.
    ///
    /// # Safety
    /// `data` must be valid for the whole span of `desc`, and nothing else may use its elements until all work that is
    /// given this view is done. Ordering that work after earlier uses is up to the caller.
    pub unsafe fn from_raw(device: &'a Device, desc: &TensorDesc, data: *mut c_void) -> Result<Self> {
        Raw::foreign(device, desc, data.into()).map(Self)
    }

    /// Its type, shape and strides, with the alignment that its address really has.
    pub fn desc(&self) -> &TensorDesc {
        &self.0.desc
    }

    /// The device that holds it.
    pub fn device(&self) -> &'a Device {
        self.0.device
    }

    /// The address of its first element, for another library to write, with the same care as for [`View::as_raw`].
    pub fn as_raw(&self) -> *mut c_void {
        self.0.address.cast()
    }
}

impl<'a> From<&'a mut Tensor> for ViewMut<'a> {
    fn from(tensor: &'a mut Tensor) -> Self {
        Self(tensor.raw())
    }
}
