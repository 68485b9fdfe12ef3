//! Problem, solver, plan, run.
//!
//! An op's problem implements [`Op`]. Each of its [`Solver`]s answers with [`Solution`]s or a [`Decline`]. A [`Plan`] is
//! the chosen solution with its kernels loaded, and a [`Call`] brings what changes between runs.
//!
//! A [`Binder`] checks a caller's arguments and makes the call, a [`PlanCache`] keeps plans, and a [`Program`] is a
//! solution that is made of other solutions.

mod binder;
mod cache;
mod call;
mod candidate;
mod children;
pub mod database;
mod fallback;
mod find;
mod op;
mod program;
mod ready;
mod reference;
#[cfg(feature = "reference")]
mod reference_solver;
mod sample;
mod self_check;
mod solver;
mod timing;
mod tune;

pub use binder::{Argument, Binder, Binding, Parameter, Span, TensorRef};
pub use cache::{PLAN_CACHE_BYTES, PlanCache};
pub use call::{Call, Scalar, Scalars, unknown_name};
pub use candidate::Candidate;
pub use children::recall_children;
pub use find::{Candidates, PlanOptions};
pub use op::{Access, HasReference, NanPolicy, Op, Operand, Problem, Work};
pub use program::{Place, Program, Step};
pub use ready::{Packed, Plan};
pub use reference::{Expected, GpuReference, HostCopy, Inputs, Oracle};
pub use sample::{Case, Guarded, POISON, Sample};
pub use self_check::stored_verdicts;
pub use solver::{Decline, Family, Packing, Solution, Solutions, Solver, boxed};
pub use timing::{Effort, time_us};
pub use tune::Choice;
