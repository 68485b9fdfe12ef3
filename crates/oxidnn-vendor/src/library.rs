//! Tables of C functions that are bound at run time.

use std::path::Path;

/// A shared library. It is never unloaded, so its functions stay valid, and so do the threads that it starts.
#[derive(Clone, Copy)]
pub struct Library(&'static libloading::Library);

impl Library {
    /// Loads a library. A bare file name leaves the search to the system's loader.
    ///
    /// # Safety
    /// Its initialisers must be safe to run at any time.
    pub unsafe fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: the caller's promise.
        let library = unsafe { libloading::Library::new(path.as_os_str()) }.map_err(describe)?;
        Ok(Self(Box::leak(Box::new(library))))
    }

    /// Looks a function up.
    ///
    /// # Safety
    /// `F` must be a pointer to a function of the type that the library's header gives it.
    pub unsafe fn function<F: Copy>(self, name: &str) -> Result<F, String> {
        // SAFETY: the caller's promise, and the library stays loaded.
        unsafe { self.0.get::<F>(name) }.map(|symbol| *symbol).map_err(describe)
    }
}

fn describe(error: libloading::Error) -> String {
    std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
}

/// Declares a table of a vendor's C functions, and a loader that finds them all. A function returns a status unless it
/// says otherwise. Each type must be the one in the vendor's header.
#[macro_export]
macro_rules! c_library {
    ($table:ident { $($function:ident($($argument:ty),*) $(-> $result:ty)?;)+ }) => {
        #[allow(non_snake_case, clippy::type_complexity)]
        pub struct $table {
            $(pub $function: unsafe extern "C" fn($($argument),*) -> $crate::c_library!(@result $($result)?),)+
        }

        impl $table {
            pub fn open(path: &std::path::Path) -> Result<Self, String> {
                // SAFETY: a vendor's libraries may be loaded at any time, and each type here is the one in its header.
                unsafe {
                    let library = $crate::Library::open(path)?;
                    Ok(Self { $($function: library.function(stringify!($function))?,)+ })
                }
            }
        }
    };
    (@result) => { std::ffi::c_int };
    (@result $result:ty) => { $result };
}

/// Calls a function of a [table](c_library), whose method `check` turns the status into a `Result`.
#[macro_export]
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $api.check(stringify!($function), ($api.$function)($($argument),*))
    };
}

/// Likewise for a function whose first argument receives the result.
#[macro_export]
macro_rules! fetch {
    ($api:expr, $function:ident($($argument:expr),*)) => {{
        let mut result = std::mem::zeroed();
        $crate::call!($api, $function(&mut result $(, $argument)*)).map(|()| result)
    }};
}
