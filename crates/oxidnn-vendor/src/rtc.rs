//! Run-time compilers. NVRTC and hiprtc have the same calls under different names.

use std::ffi::{CString, c_char, c_int};

use oxidnn_core::gpu::{Handle, Kernel, SourceFile};
use oxidnn_core::{Result, backend_error};

use crate::Library;

/// Embeds the files in the caller's folder `headers`.
#[macro_export]
macro_rules! headers {
    ($($name:literal),+ $(,)?) => {
        &[$(oxidnn_core::gpu::SourceFile {
            name: $name,
            text: include_str!(concat!("headers/", $name)),
            includes: &[],
        }),+]
    };
}

type Strings = *const *const c_char;

/// The two calls that fetch some bytes of a program.
struct Output {
    size: unsafe extern "C" fn(Handle, *mut usize) -> c_int,
    read: unsafe extern "C" fn(Handle, *mut u8) -> c_int,
}

impl Output {
    /// # Safety
    /// `program` must be live.
    unsafe fn of(&self, program: Handle) -> Vec<u8> {
        let mut size = 0;
        // SAFETY: a live program, and the buffer has the size that the compiler asked for.
        unsafe {
            (self.size)(program, &mut size);
            let mut bytes = vec![0; size];
            if size > 0 {
                (self.read)(program, bytes.as_mut_ptr());
            }
            bytes
        }
    }
}

/// A loaded compiler.
pub struct Rtc {
    name: &'static str,
    create: unsafe extern "C" fn(*mut Handle, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int,
    compile: unsafe extern "C" fn(Handle, c_int, Strings) -> c_int,
    destroy: unsafe extern "C" fn(*mut Handle) -> c_int,
    log: Output,
    image: Output,
}

/// What the compiler made of a kernel.
pub struct Compiled {
    /// The machine code, in an ELF file.
    pub image: Vec<u8>,
    /// Warnings, and the report on registers and spills.
    pub log: String,
}

impl Rtc {
    /// Binds the functions that start with `name` in lower case. `image` is the word for machine code in their names.
    ///
    /// # Safety
    /// They must have the types of NVRTC's.
    pub unsafe fn bind(library: Library, name: &'static str, image: &str) -> Result<Self, String> {
        let prefix = name.to_lowercase();
        // SAFETY: the caller's promise.
        unsafe {
            let output = |what: &str| {
                let size = library.function(&format!("{prefix}Get{what}Size"))?;
                let read = library.function(&format!("{prefix}Get{what}"))?;
                Ok::<_, String>(Output { size, read })
            };
            Ok(Self {
                name,
                create: library.function(&format!("{prefix}CreateProgram"))?,
                compile: library.function(&format!("{prefix}CompileProgram"))?,
                destroy: library.function(&format!("{prefix}DestroyProgram"))?,
                log: output("ProgramLog")?,
                image: output(image)?,
            })
        }
    }

    /// Compiles `kernel`, which may include `headers` besides its own files.
    pub fn compile(&self, kernel: &Kernel, headers: &'static [SourceFile], options: &[&str]) -> Result<Compiled> {
        let mut files = kernel.files();
        files.extend(headers);
        self.compile_source(&kernel.source(), &files, options)
            .map_err(|why| backend_error(format_args!("compiling {kernel}"), why))
    }

    /// Compiles `source`, which may include `files`. A failure ends with the compiler's log.
    pub fn compile_source(&self, source: &str, files: &[&SourceFile], options: &[&str]) -> Result<Compiled, String> {
        let c_strings = |texts: &mut dyn Iterator<Item = &str>| {
            texts.map(CString::new).collect::<Result<Vec<_>, _>>().map_err(|error| error.to_string())
        };
        let pointers = |strings: &[CString]| Vec::from_iter(strings.iter().map(|string| string.as_ptr()));
        let names = c_strings(&mut files.iter().map(|file| file.name))?;
        let texts = c_strings(&mut files.iter().map(|file| file.text))?;
        let options = c_strings(&mut options.iter().copied())?;
        let source = CString::new(source).map_err(|error| error.to_string())?;

        let mut program = Handle::NULL;
        // SAFETY: every string outlives the program, and every count is its array's length.
        let (status, log, image) = unsafe {
            let texts = pointers(&texts);
            let names = pointers(&names);
            let unit = c"kernel".as_ptr();
            let count = files.len() as c_int;
            match (self.create)(&mut program, source.as_ptr(), unit, count, texts.as_ptr(), names.as_ptr()) {
                0 => {}
                status => return Err(format!("{} error {status}", self.name)),
            }
            let status = (self.compile)(program, options.len() as c_int, pointers(&options).as_ptr());
            let outputs = (status, self.log.of(program), self.image.of(program));
            (self.destroy)(&mut program);
            outputs
        };
        let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned();
        if status == 0 { Ok(Compiled { image, log }) } else { Err(format!("{} error {status}\n{log}", self.name)) }
    }
}
