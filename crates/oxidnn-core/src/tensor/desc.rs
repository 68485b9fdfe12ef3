//! Shapes, strides and alignment.

use std::cmp::Reverse;
use std::fmt;

use super::DType;
use crate::{Result, require};

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 8;

/// The widest access that any kernel makes, and so the highest alignment class.
pub const VECTOR_BYTES: usize = 16;

/// Far beyond any memory, and low enough that sums of a few sizes cannot overflow.
const MAX_BYTES: usize = 1 << (usize::BITS - 8);

/// The memory order of a packed tensor. Shapes are always in N, C, (D,) (H,) W order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layout {
    /// Row-major: NCW, NCHW or NCDHW.
    ChannelsFirst,
    /// The second axis varies fastest: NWC, NHWC or NDHWC.
    ChannelsLast,
}

/// A tensor without its data: element type, shape, strides in elements, and the alignment of its first element.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct TensorDesc {
    dtype: DType,
    rank: u8,
    alignment: u8,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
}

impl TensorDesc {
    /// A packed, row-major tensor.
    pub fn new(dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::packed(dtype, shape, Layout::ChannelsFirst)
    }

    /// A packed tensor in the given layout.
    pub fn packed(dtype: DType, shape: &[usize], layout: Layout) -> Result<Self> {
        let mut order: Vec<usize> = (0..shape.len()).collect();
        if layout == Layout::ChannelsLast && order.len() > 2 {
            order[1..].rotate_left(1);
        }
        Self::ordered(dtype, shape, &order)
    }

    /// A tensor with any strides, counted in elements. Inputs may have strides of zero.
    pub fn strided(dtype: DType, shape: &[usize], strides: &[usize]) -> Result<Self> {
        let rank = shape.len();
        require(rank <= MAX_RANK, "a tensor's rank", format_args!("at most {MAX_RANK}"), rank)?;
        require(strides.len() == rank, "the number of strides", format_args!("the rank, {rank}"), strides.len())?;

        let limit = MAX_BYTES / dtype.size();
        let small = format_args!("under 2^{} bytes", MAX_BYTES.ilog2());
        let elements = shape.iter().fold(1, |product: usize, &length| product.saturating_mul(length.max(1)));
        require(elements < limit, "a tensor", small, format_args!("the shape {}", Dims(shape)))?;
        let reaches = shape.iter().zip(strides).map(|(&length, &stride)| (length.max(2) - 1).saturating_mul(stride));
        let reach = reaches.fold(0, usize::saturating_add);
        require(reach / MAX_RANK < limit, "a tensor", small, format_args!("the strides {}", Dims(strides)))?;

        let alignment = VECTOR_BYTES as u8;
        let mut desc = Self { dtype, rank: rank as u8, alignment, shape: [1; MAX_RANK], strides: [0; MAX_RANK] };
        desc.shape[..rank].copy_from_slice(shape);
        desc.strides[..rank].copy_from_slice(strides);
        Ok(desc)
    }

    /// Declares that the first element's address is only known to be a multiple of `bytes`.
    ///
    /// The default is 16, which GPU plans use for wide accesses and check on every run. The value is rounded down to a
    /// power of two between the element's size and 16, so an address may be passed as it is.
    pub fn aligned_to(mut self, bytes: usize) -> Self {
        self.alignment = (1usize << (bytes | VECTOR_BYTES).trailing_zeros()).max(self.dtype.size()) as u8;
        self
    }

    /// The same shape and strides with another element type.
    pub fn with_dtype(&self, dtype: DType) -> Result<Self> {
        Ok(Self::strided(dtype, self.shape(), self.strides())?.aligned_to(self.alignment()))
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.rank.into()
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank()]
    }

    /// The distance between neighbours on each axis, in elements.
    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank()]
    }

    /// The alignment of the first element, in bytes.
    pub fn alignment(&self) -> usize {
        self.alignment.into()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape().iter().product()
    }

    /// Whether some axis has length zero.
    pub fn is_empty(&self) -> bool {
        self.shape().contains(&0)
    }

    /// The bytes from the start of the first element to the end of the last, gaps included.
    pub fn span_bytes(&self) -> usize {
        if self.is_empty() {
            return 0;
        }
        (1 + self.axes().map(|(length, stride)| (length - 1) * stride).sum::<usize>()) * self.dtype.size()
    }

    /// Whether both describe the same elements at the same offsets. The stride of an axis of length 1 says nothing.
    pub fn same_elements(&self, other: &Self) -> bool {
        let same_strides = || self.axes().zip(other.strides()).all(|((length, a), &b)| length == 1 || a == b);
        self.dtype == other.dtype && self.shape() == other.shape() && (self.is_empty() || same_strides())
    }
}

/// For the inner crates only.
#[doc(hidden)]
impl TensorDesc {
    /// A packed tensor whose memory order is `order`, slowest first.
    pub fn ordered(dtype: DType, shape: &[usize], order: &[usize]) -> Result<Self> {
        let mut strides = vec![0; shape.len()];
        let mut stride = 1usize;
        for &axis in order.iter().rev() {
            strides[axis] = stride;
            stride = stride.saturating_mul(shape[axis].max(1));
        }
        Self::strided(dtype, shape, &strides)
    }

    /// The bytes of the elements alone.
    pub fn bytes(&self) -> usize {
        self.len() * self.dtype.size()
    }

    /// Each axis as (length, stride).
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + '_ {
        self.shape().iter().copied().zip(self.strides().iter().copied())
    }

    /// The axes in memory order, slowest first; entries past the rank mean nothing.
    pub fn memory_order(&self) -> [usize; MAX_RANK] {
        let mut order = std::array::from_fn(|axis| axis);
        order[..self.rank()].sort_by_key(|&axis| Reverse(self.strides[axis]));
        order
    }

    /// The coordinates of the element that comes `index`-th in memory order.
    pub fn coordinates(&self, mut index: usize) -> [usize; MAX_RANK] {
        let mut coordinates = [0; MAX_RANK];
        for &axis in self.memory_order()[..self.rank()].iter().rev() {
            (index, coordinates[axis]) = (index / self.shape[axis], index % self.shape[axis]);
        }
        coordinates
    }

    /// The element offset of `coordinates`.
    pub fn offset(&self, coordinates: &[usize]) -> usize {
        coordinates.iter().zip(self.strides()).map(|(at, stride)| at * stride).sum()
    }

    /// Whether this is a packed tensor in `layout`.
    pub fn is_packed(&self, layout: Layout) -> bool {
        Self::packed(self.dtype, self.shape(), layout).is_ok_and(|packed| packed.same_elements(self))
    }

    /// The layout that a result derived from this tensor should have.
    pub fn layout(&self) -> Layout {
        // With one channel or one pixel both layouts fit; the strides as written then tell what the caller had in mind.
        match self.strides() {
            [_, channel, .., last] if channel < last => Layout::ChannelsLast,
            _ => Layout::ChannelsFirst,
        }
    }

    /// Whether two elements might share an address. Axes that interleave count as overlapping.
    pub fn may_overlap_itself(&self) -> bool {
        let mut reach = 0;
        let axes = self.memory_order().into_iter().take(self.rank()).rev();
        !self.is_empty()
            && axes.filter(|&axis| self.shape[axis] > 1).any(|axis| {
                let overlaps = self.strides[axis] <= reach;
                reach += (self.shape[axis] - 1) * self.strides[axis];
                overlaps
            })
    }

    /// This tensor repeated along its axes of length 1 to the shape of `model`, which has its rank.
    pub fn expanded(&self, model: &Self) -> Self {
        Self { shape: model.shape, strides: self.broadcast_strides(), ..*self }
    }

    /// The strides with which this tensor is read when broadcast: 0 on every axis of length 1.
    pub fn broadcast_strides(&self) -> [usize; MAX_RANK] {
        std::array::from_fn(|axis| if self.shape[axis] == 1 { 0 } else { self.strides[axis] })
    }
}

impl fmt::Display for TensorDesc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} with strides {}", self.dtype, Dims(self.shape()), Dims(self.strides()))
    }
}

impl fmt::Debug for TensorDesc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}, aligned to {}", self.alignment)
    }
}

/// Prints lengths as the driver writes them: `8x3x4x4`.
pub struct Dims<'a>(pub &'a [usize]);

impl fmt::Display for Dims<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            [] => f.write_str("()"),
            [first, rest @ ..] => {
                write!(f, "{first}")?;
                rest.iter().try_for_each(|length| write!(f, "x{length}"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn strided(shape: &[usize], strides: &[usize]) -> TensorDesc {
        TensorDesc::strided(DType::F16, shape, strides).unwrap()
    }

    #[test]
    fn channels_last_strides() {
        let desc = TensorDesc::packed(DType::F16, &[2, 3, 4, 5], Layout::ChannelsLast).unwrap();
        assert_eq!(desc.strides(), [60, 1, 15, 3]);
        assert_eq!((desc.layout(), desc.span_bytes()), (Layout::ChannelsLast, 240));
        assert_eq!(desc.coordinates(64)[..4], [1, 1, 0, 1]);
    }

    #[test]
    fn overlap() {
        assert!(!strided(&[4, 1, 5], &[7, 0, 1]).may_overlap_itself());
        assert!(strided(&[4, 5], &[4, 1]).may_overlap_itself());
        assert!(strided(&[4, 5], &[0, 1]).may_overlap_itself());
    }

    #[test]
    fn alignment_is_a_class() {
        let desc = strided(&[4], &[1]);
        assert_eq!([0, 1, 6, 24, 4096].map(|bytes| desc.aligned_to(bytes).alignment()), [16, 2, 2, 8, 16]);
    }

    #[test]
    fn overflow_is_an_error() {
        let error = TensorDesc::new(DType::F32, &[1 << 40, 0, 1 << 40]).unwrap_err().to_string();
        assert!(error.contains("1099511627776x0x1099511627776"), "{error}");
        assert!(TensorDesc::strided(DType::F32, &[3], &[usize::MAX]).is_err());
        assert!(TensorDesc::new(DType::F32, &[1; 9]).is_err());
    }
}
