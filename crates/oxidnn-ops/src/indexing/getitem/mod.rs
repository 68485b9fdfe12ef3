//! Indexing with slices and index tensors, as NumPy's `y = x[1:5:2, i, j]`, and its gradient, which adds `dy` into zeros.
//!
//! The index tensors share a shape. At each of its *places* they name one *slot* of x, whose *columns* are the sliced axes.
//! A negative index counts from the end. One that is out of range is reported in the status: it gives zeros going forward,
//! and is left out going backward.

mod cpu;
mod gpu;
#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;

use oxidnn_core::plan::{Access, Call, Op, Operand, Problem, Solver, Work};
use oxidnn_core::tensor::{Dims, Fill, Filler, TensorDesc};
use oxidnn_core::{Result, require};

use crate::engines::joint_walk::JointWalk;
use crate::engines::map::check_like;
use crate::registration::{Direction, Registered, Tensors};
use crate::status::{self, Integers};
use crate::{register, settings};

/// What runs call the index tensors, in the order of their axes.
pub const INDEX_NAMES: [&str; MOST_INDICES] = ["index0", "index1", "index2", "index3", "index4"];
const MOST_INDICES: usize = 5;

/// What is taken from one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Selector {
    /// Evenly spaced elements.
    Slice {
        /// The first.
        start: usize,
        /// All come before this.
        end: usize,
        /// The distance between them.
        step: usize,
    },
    /// The elements that a tensor names.
    Index(TensorDesc),
}

/// A tensor, and what is taken from each of its axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Selection {
    x: TensorDesc,
    selectors: Vec<Selector>,
}

impl Selection {
    /// All of `x`.
    pub fn new(x: &TensorDesc) -> Self {
        Self { x: *x, selectors: x.shape().iter().map(|&end| Selector::Slice { start: 0, end, step: 1 }).collect() }
    }

    /// Narrows an axis that is still whole.
    pub fn select(mut self, axis: usize, selector: Selector) -> Result<Self> {
        require(axis < self.x.rank(), "a selected axis", format_args!("below the rank, {}", self.x.rank()), axis)?;
        require(self.is_whole(axis), "a selected axis", "selected only once", axis)?;
        let length = self.x.shape()[axis];
        match selector {
            Selector::Slice { start, end, step } => {
                let expected = format_args!("within 0..{length}, with a step from 1 to that length");
                let fits = start <= end && end <= length && (1..=length.max(1)).contains(&step);
                require(
                    fits,
                    format_args!("the slice of axis {axis}"),
                    expected,
                    format_args!("{start}..{end} by {step}"),
                )?;
            }
            Selector::Index(desc) => {
                Integers::check("an index", &desc)?;
                let count = self.indices().count();
                let shape = self.indices().next().map_or(desc, |(_, first)| first);
                require(
                    count < MOST_INDICES,
                    "the number of index tensors",
                    format_args!("at most {MOST_INDICES}"),
                    count + 1,
                )?;
                require(
                    desc.shape() == shape.shape(),
                    "the shape of an index",
                    Dims(shape.shape()),
                    Dims(desc.shape()),
                )?;
                require(length > 0, "an indexed axis's length", "at least 1", length)?;
            }
        }
        self.selectors[axis] = selector;
        Ok(self)
    }

    fn is_whole(&self, axis: usize) -> bool {
        self.selectors[axis] == Selector::Slice { start: 0, end: self.x.shape()[axis], step: 1 }
    }

    /// Each indexed axis, and its tensor.
    fn indices(&self) -> impl Iterator<Item = (usize, TensorDesc)> + '_ {
        self.selectors
            .iter()
            .enumerate()
            .filter_map(|(axis, it)| if let Selector::Index(desc) = it { Some((axis, *desc)) } else { None })
    }

    /// Each sliced axis, with its start, length and step.
    fn slices(&self) -> impl Iterator<Item = (usize, [usize; 3])> + '_ {
        self.selectors.iter().enumerate().filter_map(|(axis, selector)| match *selector {
            Selector::Slice { start, end, step } => Some((axis, [start, (end - start).div_ceil(step), step])),
            Selector::Index(_) => None,
        })
    }

    /// The axes of y that the index tensors give: in place of the indexed axes if those are neighbours, and else first.
    fn index_axes(&self) -> std::ops::Range<usize> {
        let Some((first, desc)) = self.indices().next() else { return 0..0 };
        let start = if self.indices().zip(first..).all(|((axis, _), next)| axis == next) { first } else { 0 };
        start..start + desc.rank()
    }

    /// The shape of y.
    pub fn shape(&self) -> Vec<usize> {
        let mut shape = Vec::from_iter(self.slices().map(|(_, [_, length, _])| length));
        let at = self.index_axes().start;
        shape.splice(at..at, self.indices().next().map_or(Vec::new(), |(_, desc)| desc.shape().to_vec()));
        shape
    }
}

/// One pass.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GetItem {
    selection: Selection,
    y: TensorDesc,
    backward: bool,
}

/// What solvers see. Mirrors the struct of getitem.cu.
#[derive(Clone, Copy)]
#[repr(C)]
struct Geometry {
    /// With their offsets in y and in each index tensor.
    places: JointWalk<{ 1 + MOST_INDICES }>,
    /// With their offsets in x. A slot's number is row-major over the indexed axes.
    slots: JointWalk<1>,
    /// With their offsets in x and in y.
    columns: JointWalk<2>,
    /// The offset in x at which the slices start.
    origin: usize,
    /// The lengths of the indexed axes, and then zeros.
    lengths: [usize; MOST_INDICES],
}

impl GetItem {
    /// For the backward pass, the selection's tensor describes `dx`, and `y` describes `dy`.
    pub fn new(selection: Selection, y: &TensorDesc, backward: bool) -> Result<Self> {
        check_like(if backward { "dy" } else { "y" }, y, &selection.x, &selection.shape())?;
        let problem = Self { selection, y: *y, backward };
        let Geometry { places, slots, .. } = problem.geometry();
        let count = places.len().max(slots.len());
        require(
            count < 1 << 31,
            "the size of an index tensor, and that of the indexed axes together,",
            "below 2^31",
            count,
        )?;
        Ok(problem)
    }

    /// What this pass calls x and y.
    fn names(&self) -> [&'static str; 2] {
        if self.backward { ["dx", "dy"] } else { ["x", "y"] }
    }

    fn geometry(&self) -> Geometry {
        let selection @ Selection { x, .. } = &self.selection;
        let y = &self.y;
        let index_axes = self.selection.index_axes();
        let place = |axis: usize| {
            let mut strides = [y.strides()[axis], 0, 0, 0, 0, 0];
            strides[1..]
                .iter_mut()
                .zip(selection.indices())
                .for_each(|(to, (_, it))| *to = it.strides()[axis - index_axes.start]);
            (y.shape()[axis], strides)
        };
        let column = |((axis, [_, length, step]), y_axis): ((usize, [usize; 3]), usize)| {
            (length, [x.strides()[axis] * step, y.strides()[y_axis]])
        };
        let mut lengths = selection.indices().map(|(axis, _)| x.shape()[axis]);
        Geometry {
            places: JointWalk::in_order(index_axes.clone().map(place)),
            slots: JointWalk::in_order(Vec::from_iter(
                selection.indices().map(|(axis, _)| (x.shape()[axis], [x.strides()[axis]])),
            )),
            columns: JointWalk::new(
                selection.slices().zip((0..y.rank()).filter(|axis| !index_axes.contains(axis))).map(column),
            ),
            origin: selection.slices().map(|(axis, [start, ..])| start * x.strides()[axis]).sum(),
            lengths: std::array::from_fn(|_| lengths.next().unwrap_or(0)),
        }
    }

    fn integers(&self, call: &Call) -> [Integers; MOST_INDICES] {
        let mut descs = self.selection.indices().map(|(_, desc)| desc);
        INDEX_NAMES.map(|name| Integers::new(call.tensor_or_null(name), &descs.next().unwrap_or(self.y)))
    }

    /// What zeroes dx first, if the slices leave some of it out.
    fn eraser(&self) -> Option<Filler> {
        let leaves_some = self.selection.slices().any(|(axis, _)| !self.selection.is_whole(axis));
        (self.backward && leaves_some).then(|| Filler::new(self.y.dtype()))
    }

    /// # Safety
    /// The call must be this problem's.
    unsafe fn erase(&self, eraser: &Option<Filler>, call: &Call) -> Result<()> {
        // SAFETY: the caller's promise.
        let erase = |it: &Filler| unsafe {
            it.fill(call.stream, &self.selection.x, call.tensor("dx"), Fill::between(0.0, 0.0), 0)
        };
        eraser.iter().try_for_each(erase)
    }
}

register!("getitem", GetItem, random::random);

settings! {
    /// What selects a kernel, besides the tensors.
    pub struct Settings {
        /// What is computed.
        pub pass: Direction,
        /// The axes of the tensors `index0`, `index1` and so on, in rising order.
        #[serde(default)]
        pub indexed_axes: Vec<usize>,
        /// The axis, the start, the end and the step of each slice.
        #[serde(default)]
        pub slices: Vec<[usize; 4]>,
    }
}

impl Registered for GetItem {
    type Settings = Settings;

    fn build(settings: &Settings, tensors: &Tensors) -> Result<Self> {
        let Settings { pass, indexed_axes, slices } = settings;
        let is_valid = indexed_axes.is_sorted() && indexed_axes.len() <= MOST_INDICES;
        let expected = format_args!("at most {MOST_INDICES}, in rising order");
        require(is_valid, "the indexed axes", expected, format_args!("{indexed_axes:?}"))?;
        let x = tensors.required("x")?;
        let mut selection = Selection::new(&x);
        for (&axis, name) in indexed_axes.iter().zip(INDEX_NAMES) {
            selection = selection.select(axis, Selector::Index(tensors.required(name)?))?;
        }
        for &[axis, start, end, step] in slices {
            selection = selection.select(axis, Selector::Slice { start, end, step })?;
        }
        let y = tensors.optional("y").map_or_else(|| TensorDesc::new(x.dtype(), &selection.shape()), Ok)?;
        Self::new(selection, &y, pass.is_backward())
    }

    fn settings(&self) -> Settings {
        let selection = &self.selection;
        let slice = |(axis, selector): (usize, &Selector)| match *selector {
            Selector::Slice { start, end, step } if !selection.is_whole(axis) => Some([axis, start, end, step]),
            _ => None,
        };
        Settings {
            pass: Direction::backward_if(self.backward),
            indexed_axes: selection.indices().map(|(axis, _)| axis).collect(),
            slices: selection.selectors.iter().enumerate().filter_map(slice).collect(),
        }
    }
}

impl Op for GetItem {
    const SOLVERS: &'static [Solver<Self>] =
        &[Solver::gpu(1001, "getitem_gpu", gpu::solve), Solver::cpu(1002, "getitem_cpu", cpu::solve)];
}

impl Problem for GetItem {
    fn operands(&self) -> Vec<Operand> {
        let x = &self.selection.x;
        let [x_name, y_name] = self.names();
        let (whole, part) = if self.backward { (Access::Write, Access::Read) } else { (Access::Read, Access::Write) };
        let indices = self.selection.indices().zip(INDEX_NAMES).map(|((axis, desc), name)| {
            // Fills go through f32.
            let length = x.shape()[axis].min(1 << 23) as i32;
            Operand::new(name, &desc, Access::Read).filled(Fill::integers(-length, length - 1))
        });
        [Operand::new(x_name, x, whole), Operand::new(y_name, &self.y, part), status::operand()]
            .into_iter()
            .chain(indices)
            .collect()
    }

    fn work(&self) -> Work {
        let x = if self.backward { self.selection.x.bytes() } else { self.selection.x.bytes().min(self.y.bytes()) };
        let indices: usize = self.selection.indices().map(|(_, desc)| desc.bytes()).sum();
        Work { flops: self.y.len() as f64, bytes: (x + self.y.bytes() + indices) as f64 }
    }
}
