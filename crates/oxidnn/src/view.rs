//! Tensors in memory that something else owns.

use std::ffi::c_void;
use std::fmt;

use oxidnn_core::device::{Address, Buffer};
use oxidnn_core::plan::{HostCopy, TensorRef};
use oxidnn_core::tensor::Walk;
use oxidnn_core::{memory, require};

use crate::{DType, Device, Element, Layout, Result, Tensor, TensorDesc};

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

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.0.desc.shape()
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.0.desc.dtype()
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
        require(T::DTYPE == self.dtype(), "the type asked for", self.dtype(), T::DTYPE)?;
        let mut elements = memory::zeroed(self.desc().len())?;
        self.read_row_major(bytemuck::cast_slice_mut(&mut elements))?;
        Ok(elements)
    }

    /// The bytes of those elements, in the host's byte order.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = memory::zeroed(self.desc().bytes())?;
        self.read_row_major(&mut bytes)?;
        Ok(bytes)
    }

    /// Fills `to`, which has the size of the elements.
    pub(crate) fn read_row_major(&self, to: &mut [u8]) -> Result<()> {
        let desc = self.desc();
        let size = desc.dtype().size();
        self.with_host_span(|span| {
            if desc.is_packed(Layout::ChannelsFirst) {
                return to.copy_from_slice(span);
            }
            let mut next = 0;
            Walk::in_order(desc, &Vec::from_iter(0..desc.rank())).for_each(0..desc.len(), |offset| {
                to[next..][..size].copy_from_slice(&span[offset * size..][..size]);
                next += size;
            });
        })
    }

    /// Waits for the work that writes it, and calls `read` with its span in host memory.
    pub(crate) fn with_host_span<T>(&self, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let Raw { device, desc, address, owner } = &self.0;
        owner.iter().try_for_each(|buffer| buffer.before_read(&device.stream().0))?;
        // SAFETY: a view's span is initialised, and nothing writes it while the view is borrowed.
        let copy = unsafe { HostCopy::new(&device.stream().0, desc, *address)? };
        Ok(read(copy.bytes()))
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

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.0.desc.shape()
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.0.desc.dtype()
    }

    /// The device that holds it.
    pub fn device(&self) -> &'a Device {
        self.0.device
    }

    /// The address of its first element, for another library to write, with the same care as for [`View::as_raw`].
    pub fn as_raw(&self) -> *mut c_void {
        self.0.address.cast()
    }

    /// The same view for a shorter time, after which this one can be used again.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut(self.0)
    }

    /// Queues a copy of the whole span of `source`, gaps included, so this view must own its gaps too.
    pub(crate) fn copy_span(&mut self, source: View) -> Result<()> {
        let stream = &self.device().stream().0;
        let bytes = self.desc().span_bytes();
        debug_assert!(source.desc().span_bytes() == bytes && source.device().name() == self.device().name());
        source.0.owner.iter().try_for_each(|buffer| buffer.before_read(stream))?;
        self.0.owner.iter().try_for_each(|buffer| buffer.before_write(stream))?;
        // SAFETY: both spans have this size on the stream's device, and nothing else looks into the one that is written.
        // Our own buffers now outlive this stream's work, and a copy of a host slice is done before this returns.
        unsafe { stream.copy(self.0.address, source.0.address, bytes) }
    }
}

impl<'a> From<&'a mut Tensor> for ViewMut<'a> {
    fn from(tensor: &'a mut Tensor) -> Self {
        Self(tensor.raw())
    }
}
