//! A call's arguments under the names that its operation gives them, and the cached plan for them.

use std::any::TypeId;
use std::borrow::Cow;
use std::hash::{Hash, Hasher};
use std::ops::Index;
use std::sync::Arc;

use oxidnn::TensorDesc;

use super::plan::Prepared;
use super::{Choice, Handle, Ready, Task};
use crate::abi::{Data, DataMut};
use crate::failure::Result;

pub type Name = Cow<'static, str>;

/// What C says of a tensor. `None` means that it has the layout that the plan expects.
pub trait Described: Into<Option<TensorDesc>> {}
impl<T: Into<Option<TensorDesc>>> Described for T {}

#[derive(Clone, Copy)]
pub(super) enum Place {
    Read(Data),
    Written(DataMut),
    /// Read from the first and written to the second, which are usually the same.
    Updated(Data, DataMut),
    /// So many bytes of our own host memory.
    Host(Data, usize),
    /// An output that nobody wants.
    Discarded,
}

pub(super) struct Argument {
    pub name: Name,
    pub desc: Option<TensorDesc>,
    pub place: Place,
}

#[derive(Clone, Copy)]
pub(super) enum Number {
    Float(f64),
    Integer(u64),
}

/// The tensors that a call has been given. Indexing by a name gives a description, with the alignment of the data.
pub struct Tensors(pub(super) Vec<Argument>);

impl Tensors {
    pub fn get(&self, name: &str) -> Option<&TensorDesc> {
        self.0.iter().find(|it| it.name == name)?.desc.as_ref()
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|it| it.name == name)
    }
}

impl Index<&str> for Tensors {
    type Output = TensorDesc;

    fn index(&self, name: &str) -> &TensorDesc {
        self.get(name).unwrap_or_else(|| unreachable!("the function describes {name} before it plans"))
    }
}

impl Hash for Tensors {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_usize(self.0.len());
        for Argument { name, desc, .. } in &self.0 {
            name.hash(state);
            // A description's own hash is four times as long as this, and most of the cost of a look-up.
            let Some(desc) = desc else {
                state.write_u8(0);
                continue;
            };
            state.write(&[desc.alignment() as u8, desc.dtype() as u8, desc.rank() as u8]);
            for (&length, &stride) in desc.shape().iter().zip(desc.strides()) {
                match (length | stride) >> 31 {
                    0 => state.write_u64((length as u64) << 32 | stride as u64),
                    _ => (u64::MAX, length, stride).hash(state),
                }
            }
        }
    }
}

/// A call that is being put together. `Plan` is `()` until it is planned; what is added later is no part of the key.
#[must_use]
pub struct Call<'a, Plan = ()> {
    pub(super) handle: &'a Handle,
    pub(super) tensors: Tensors,
    pub(super) scalars: Vec<(Name, Number)>,
    pub(super) plan: Plan,
}

impl Handle {
    pub fn call(&self) -> Call<'_> {
        Call { handle: self, tensors: Tensors(Vec::with_capacity(10)), scalars: Vec::new(), plan: () }
    }
}

impl<'a, Plan> Call<'a, Plan> {
    pub fn input<const M: bool>(self, name: impl Into<Name>, desc: impl Described, data: Data<M>) -> Self {
        self.tensor(name.into(), desc.into(), data.address(), Place::Read(data.read_only()))
    }

    pub fn output(self, name: impl Into<Name>, desc: impl Described, data: DataMut) -> Self {
        self.tensor(name.into(), desc.into(), data.address(), Place::Written(data))
    }

    /// A tensor that the operation changes in place.
    pub fn update(self, name: impl Into<Name>, desc: impl Described, data: DataMut) -> Self {
        self.update_into(name, desc, data.read_only(), data)
    }

    /// The same, with the result going elsewhere.
    pub fn update_into(self, name: impl Into<Name>, desc: impl Described, from: Data, to: DataMut) -> Self {
        self.tensor(name.into(), desc.into(), to.address(), Place::Updated(from, to))
    }

    /// An output that the operation always writes, and that C may leave null.
    pub fn optional_output(self, name: impl Into<Name>, desc: impl Described, data: DataMut) -> Self {
        if data.is_null() { self.tensor(name.into(), None, 0, Place::Discarded) } else { self.output(name, desc, data) }
    }

    /// An input that the library provides. `values` must cover `desc`.
    pub fn host_input<T: Copy>(self, name: &'static str, desc: TensorDesc, values: &'a [T]) -> Self {
        // SAFETY: it is borrowed for as long as the call lives, and only its own bytes are read.
        let data = unsafe { Data::new(values.as_ptr().cast()) };
        self.tensor(name.into(), Some(desc), 0, Place::Host(data, size_of_val(values)))
    }

    pub fn scalar(mut self, name: impl Into<Name>, value: impl Into<f64>) -> Self {
        self.scalars.push((name.into(), Number::Float(value.into())));
        self
    }

    pub fn integer(mut self, name: &'static str, value: u64) -> Self {
        self.scalars.push((name.into(), Number::Integer(value)));
        self
    }

    /// `alpha` and `beta`, unless they are the defaults, which are all that an integer result allows.
    pub fn blend(self, alpha: f64, beta: f64) -> Self {
        self.when((alpha, beta) != (1.0, 0.0), |call| call.scalar("alpha", alpha).scalar("beta", beta))
    }

    pub fn when(self, wanted: bool, add: impl FnOnce(Self) -> Self) -> Self {
        if wanted { add(self) } else { self }
    }

    #[inline]
    fn tensor(mut self, name: Name, desc: Option<TensorDesc>, address: usize, place: Place) -> Self {
        self.tensors.0.push(Argument { name, desc: desc.map(|desc| desc.aligned_to(address)), place });
        self
    }
}

/// Makes the operation for a call's tensors and settings. It may capture nothing, so that those two and its own type
/// are a complete key.
pub trait Build<S, T>: Fn(&Tensors, &S) -> Result<T> + 'static {}
impl<S, T, F: Fn(&Tensors, &S) -> Result<T> + 'static> Build<S, T> for F {}

impl<'a> Call<'a> {
    /// Finds the plan in the handle's cache, or makes it.
    pub fn plan<S: Hash, T: Into<Task>>(
        self,
        settings: &S,
        build: impl Fn(&Tensors, &S) -> Result<T> + 'static,
    ) -> Result<Ready<'a>> {
        let plan = self.prepare(&Choice::Best, settings, &build)?;
        Ok(self.planned(plan))
    }

    /// Plans and runs, with the handle's scratch as the workspace.
    pub fn run<S: Hash, T: Into<Task>>(
        self,
        settings: &S,
        build: impl Fn(&Tensors, &S) -> Result<T> + 'static,
    ) -> Result {
        self.plan(settings, build)?.launch()
    }

    /// The plan for a choice of solution.
    pub fn prepare<S: Hash, T: Into<Task>, B: Build<S, T>>(
        &self,
        choice: &Choice,
        settings: &S,
        build: &B,
    ) -> Result<Arc<Prepared>> {
        let make = || Prepared::new(&self.handle.device, build(&self.tensors, settings)?.into(), choice, &self.tensors);
        self.handle.cache.get(&self.key::<S, B>(choice, settings), make)
    }

    /// Makes `choice` mean the solution that `found` does, from now on.
    pub fn pin<S: Hash, T: Into<Task>, B: Build<S, T>>(
        &self,
        (choice, found): (&Choice, &Choice),
        settings: &S,
        build: &B,
    ) -> Result {
        let plan = Prepared::new(&self.handle.device, build(&self.tensors, settings)?.into(), found, &self.tensors)?;
        self.handle.cache.put(&self.key::<S, B>(choice, settings), plan);
        Ok(())
    }

    pub fn planned(self, plan: Arc<Prepared>) -> Ready<'a> {
        Call { handle: self.handle, tensors: self.tensors, scalars: self.scalars, plan }
    }

    pub fn tensors(&self) -> &Tensors {
        &self.tensors
    }

    fn key<S: Hash, B: 'static>(&self, choice: &Choice, settings: &S) -> impl Hash {
        const { assert!(size_of::<B>() == 0, "what it captures belongs in the settings") };
        (TypeId::of::<B>(), choice, settings, &self.tensors)
    }
}
