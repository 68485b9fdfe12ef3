//! Reading tensors' shapes and layouts from flags.

use oxidnn_core::tensor::{DType, TensorDesc, VECTOR_BYTES};

use super::{Flag, Flags, NCHW};
use crate::Result;

impl Flags {
    /// The input that the flags of [`NCHW`] describe.
    pub fn nchw(&self) -> Result<TensorDesc> {
        let shape = match self.text("shape") {
            "" => NCHW[..4].iter().map(|flag| self.at_least(flag.long, 0)).collect(),
            lengths => self.lengths("shape", lengths),
        };
        self.placed("in", self.dtype, &shape?)
    }

    /// The lengths that a flag for each axis gives, if the line has any of those. A length of 0 leaves its axis out.
    pub fn lengths_by_axis(&self, axes: &[Flag]) -> Result<Option<Vec<usize>>> {
        let Some(given) = axes.iter().find(|axis| self.given(axis.long)) else { return Ok(None) };
        if self.given("input") {
            return Err(self.refuse(given.long, "left out if --input is given"));
        }
        let mut lengths = axes.iter().map(|axis| self.at_least(axis.long, 0)).collect::<Result<Vec<_>>>()?;
        let batch = lengths.remove(0);
        Ok(Some(std::iter::once(batch).chain(lengths.into_iter().filter(|&length| length > 0)).collect()))
    }

    /// A tensor written as `LENGTHS[,STRIDES|,LAYOUT][,TYPE][,alignN]`, of the type `usual` unless it names one.
    pub fn tensor(&self, long: &str, usual: DType) -> Result<TensorDesc> {
        self.parse_tensor(long, self.text(long), usual)
    }

    /// The same from `text`, a part of the flag `long`.
    pub fn parse_tensor(&self, long: &str, text: &str, usual: DType) -> Result<TensorDesc> {
        let mut parts = text.split(',');
        let shape = self.lengths(long, parts.next().unwrap_or(""))?;
        let mut desc = TensorDesc::new(usual, &shape)?;
        let mut alignment = VECTOR_BYTES;
        for part in parts {
            if let Some(bytes) = part.strip_prefix("align") {
                alignment = bytes.parse().map_err(|_| self.refuse(long, "followed by a number after align"))?;
            } else if let Ok(dtype) = part.parse() {
                desc = TensorDesc::strided(dtype, &shape, desc.strides())?;
            } else if part.starts_with(|first: char| first.is_ascii_digit()) {
                desc = TensorDesc::strided(desc.dtype(), &shape, &self.lengths(long, part)?)?;
            } else {
                desc = TensorDesc::ordered(desc.dtype(), &shape, &self.axis_order(long, part, shape.len())?)?;
            }
        }
        Ok(desc.aligned_to(alignment))
    }

    /// A tensor whose lengths are in the flag `long`. It is placed there too, or else as by [`placed`](Self::placed).
    pub fn placed_tensor(&self, long: &str, tensor: &str) -> Result<TensorDesc> {
        let desc = self.tensor(long, self.dtype)?;
        if self.text(long).contains(',') { Ok(desc) } else { self.placed(tensor, self.dtype, desc.shape()) }
    }

    /// As [`tensor`](Self::tensor), if the flag has a value.
    pub fn optional_tensor(&self, long: &str, usual: DType) -> Result<Option<TensorDesc>> {
        (!self.text(long).is_empty()).then(|| self.tensor(long, usual)).transpose()
    }

    /// Likewise, and if the flag has no value a packed tensor that is otherwise like `model`.
    pub fn tensor_like(&self, long: &str, model: &TensorDesc) -> Result<TensorDesc> {
        let packed = TensorDesc::packed(model.dtype(), model.shape(), model.layout())?;
        Ok(self.optional_tensor(long, model.dtype())?.unwrap_or(packed))
    }

    /// `desc` with its axes in the order of `--layout`, if that is given.
    pub fn laid_out(&self, desc: TensorDesc) -> Result<TensorDesc> {
        if !self.given("layout") {
            return Ok(desc);
        }
        let order = self.axis_order("layout", self.text("layout"), desc.rank())?;
        Ok(TensorDesc::ordered(desc.dtype(), desc.shape(), &order)?.aligned_to(desc.alignment()))
    }

    /// An axis of a tensor of `rank`. A negative one counts from the end.
    pub fn axis(&self, long: &str, rank: usize) -> Result<usize> {
        let axis = self.integer(long);
        let rank = rank as i64;
        let expected = || self.refuse(long, format_args!("an axis from {} to {}", -rank, rank - 1));
        (-rank..rank).contains(&axis).then(|| axis.rem_euclid(rank) as usize).ok_or_else(expected)
    }

    /// Numbers joined by `x`, as a part of the flag `long`.
    pub fn lengths(&self, long: &str, text: &str) -> Result<Vec<usize>> {
        text.split('x')
            .filter(|_| text != "()")
            .map(|number| number.parse().map_err(|_| self.refuse(long, "whole numbers joined by x")))
            .collect()
    }

    /// Numbers joined by commas.
    pub fn list(&self, long: &str) -> Result<Vec<usize>> {
        let number = |text: &str| text.parse().map_err(|_| self.refuse(long, "whole numbers joined by commas"));
        self.text(long).split(',').filter(|text| !text.is_empty()).map(number).collect()
    }

    /// Exactly `count` of them, for which the last repeats.
    pub fn list_of(&self, long: &str, count: usize) -> Result<Vec<usize>> {
        let mut numbers = self.list(long)?;
        let last = *numbers.last().ok_or_else(|| self.refuse(long, "at least one number"))?;
        numbers.resize(count, last);
        Ok(numbers)
    }

    /// The tensor that a flag specifies, or else a packed one of `shape`.
    pub fn tensor_or(&self, long: &str, usual: DType, shape: &[usize]) -> Result<TensorDesc> {
        if self.text(long).is_empty() { Ok(TensorDesc::new(usual, shape)?) } else { self.tensor(long, usual) }
    }

    /// `desc` if the flag is on, and else MIOpen's non-contiguous tensor: its first and last axes swapped in memory.
    pub fn transposed_unless(&self, long: &str, desc: TensorDesc) -> Result<TensorDesc> {
        if self.is_on(long) || desc.rank() < 2 {
            return Ok(desc);
        }
        let mut order = Vec::from_iter(0..desc.rank());
        order.swap(0, desc.rank() - 1);
        Ok(TensorDesc::ordered(desc.dtype(), desc.shape(), &order)?)
    }

    /// A tensor placed by `--{tensor}_layout` or `--{tensor}_strides`, and by `--{tensor}_align`.
    pub fn placed(&self, tensor: &str, dtype: DType, shape: &[usize]) -> Result<TensorDesc> {
        let [layout, strides] = ["layout", "strides"].map(|what| format!("{tensor}_{what}"));
        let desc = match (self.text(&layout), self.text(&strides)) {
            ("", "") => TensorDesc::new(dtype, shape)?,
            (name, "") => TensorDesc::ordered(dtype, shape, &self.axis_order(&layout, name, shape.len())?)?,
            ("", numbers) => TensorDesc::strided(dtype, shape, &self.lengths(&strides, numbers)?)?,
            _ => return Err(self.refuse(&strides, format_args!("left out if --{layout} is given"))),
        };
        self.aligned(tensor, desc)
    }

    /// `desc` with the alignment of `--{tensor}_align`.
    pub fn aligned(&self, tensor: &str, desc: TensorDesc) -> Result<TensorDesc> {
        let align = format!("{tensor}_align");
        Ok(desc.aligned_to(if self.given(&align) { self.at_least(&align, 1)? } else { VECTOR_BYTES }))
    }

    /// The axes from slowest to fastest, for any order of the letters N, C, (D,) (H,) W.
    pub fn axis_order(&self, long: &str, name: &str, rank: usize) -> Result<Vec<usize>> {
        if name.ends_with(['c', '4', '8']) && name.len() > rank {
            return Err(self.refuse(long, "a plain layout (only conv takes vector layouts)"));
        }
        let letters = ["NCW", "NCHW", "NCDHW"].get(rank.wrapping_sub(3)).copied();
        // MIOpen's layer norm calls a matrix NW.
        let letters = letters.unwrap_or(if name.contains(['W', 'w']) { "NW" } else { "NC" });
        let order: Vec<_> = name.chars().filter_map(|letter| letters.find(letter.to_ascii_uppercase())).collect();
        if name.len() == rank && (0..rank).all(|axis| order.contains(&axis)) {
            return Ok(order);
        }
        Err(self.refuse(long, format_args!("{letters}, N{}C or another order of those letters", &letters[2..])))
    }
}
