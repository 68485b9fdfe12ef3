//! For frameworks and engines: running ops on your memory, into your outputs, on your stream and with your allocator.
//!
//! A [`Context`] is all that most hosts need. It plans each operation once, and finds it a workspace.
//!
//! ```
//! use oxidnn::embed::Context;
//! use oxidnn::{Args, Conv, ConvOptions, DType, Device, PlanOptions, Stream, TensorDesc, View, ViewMut};
//!
//! let device = Device::cpu()?;
//! let mut context = Context::new(&device, &PlanOptions::new());
//!
//! // The host's own memory, and on a GPU its own stream.
//! let (input, filter, mut output) = ([1.0f32, 2.0, 3.0], [1.0f32, 10.0], [0.0f32; 2]);
//! let line = |length| TensorDesc::new(DType::F32, &[1, 1, length]);
//! // SAFETY: each array has the elements of its description, and outlives the run. A CPU ignores the stream's handle.
//! let (x, w, y, stream) = unsafe {
//!     (
//!         View::from_raw(&device, &line(3)?, input.as_ptr().cast())?,
//!         View::from_raw(&device, &line(2)?, filter.as_ptr().cast())?,
//!         ViewMut::from_raw(&device, &line(2)?, output.as_mut_ptr().cast())?,
//!         Stream::from_raw(&device, std::ptr::null_mut()),
//!     )
//! };
//! // A view's description has the alignment of its address, so the plan suits it.
//! let conv = Conv::new(x.desc(), w.desc(), &ConvOptions::new())?.output(y.desc())?.forward()?;
//! context.run(&conv, Args::new().input("x", x).input("w", w).output("y", y).stream(&stream))?;
//! assert_eq!(output, [21.0, 32.0]);
//! # Ok::<(), oxidnn::Error>(())
//! ```
//!
//! A host that counts its microseconds, as oxidnn's C library and Python package do, puts the parts together itself:
//!
//! | Part | Gives |
//! | --- | --- |
//! | [`PlanCache`], [`HostBytes`] | Plans under the host's own key, so that a call builds no [`Operation`](crate::Operation) |
//! | [`RunRaw`] | Runs on bare addresses, which compare no names or descriptions |
//! | [`Scratch`], [`Allocator`] | Workspaces that no two streams or graphs share |
//! | [`current_device`], [`locate`], [`copy`] | The host's GPU, the device of an address, and copies on a stream |
//! | [`prefer_large_pages`] | Fewer page faults in a large result on the CPU |
//! | `operation`, `ops` | Any op by its name, for bindings to other languages. They need the feature `registry` |

mod context;
mod raw;
#[cfg(feature = "registry")]
mod registry;
mod scratch;

pub use oxidnn_core::cpu::pages::prefer_large_pages;
pub use oxidnn_core::gpu::Memory;
pub use oxidnn_core::plan::PlanCache;

pub use self::context::Context;
pub use self::raw::{HostBytes, RunRaw, copy, current_device, locate};
#[cfg(feature = "registry")]
pub use self::registry::{operation, ops};
pub use self::scratch::{Allocator, Scratch};
