//! Problem, solver, plan, run.
//!
//! An op's problem implements [`Op`]. Each of its [`Solver`]s answers with [`Solution`]s or a [`Decline`]. A [`Plan`] is
//! the chosen solution with its kernels loaded, and a [`Call`] brings what changes between runs.

mod call;
mod candidate;
pub mod database;
mod find;
mod op;
mod ready;
mod reference;
mod sample;
mod solver;
mod timing;
mod tune;

pub use call::{Call, Scalar, Scalars, unknown_name};
pub use candidate::Candidate;
pub use find::{Candidates, PlanOptions};
pub use op::{Access, NanPolicy, Op, Operand, Problem, Work};
pub use ready::{PLAN_CACHE_BYTES, Packed, Plan};
pub use reference::{Expected, GpuReference, HostCopy, Inputs, Oracle};
pub use sample::{Case, Guarded, POISON, Sample};
pub use solver::{Decline, Family, Packing, Solution, Solutions, Solver, boxed};
pub use timing::{Effort, time_us};
pub use tune::Choice;
