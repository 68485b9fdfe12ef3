//! A code object's instructions, by the disassembler of comgr, the library behind hiprtc.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char};

use libloading::Library;
use object::{Object, ObjectSection};

/// One instruction, and its offset in the code.
pub struct Instruction {
    offset: usize,
    pub text: String,
}

impl Instruction {
    pub fn is_matrix(&self) -> bool {
        self.text.starts_with("v_mfma") || self.text.starts_with("v_wmma")
    }

    /// Where it goes, if it is a branch. The operand counts words from the next instruction, in 16 bits.
    fn destination(&self) -> Option<usize> {
        let (name, words) = self.text.split_once(' ')?;
        let words = words.parse::<u16>().ok().filter(|_| name.starts_with("s_cbranch") || name == "s_branch")?;
        (self.offset + 4).checked_add_signed(4 * isize::from(words as i16))
    }
}

/// What comgr's callbacks work on.
struct Listing<'a> {
    code: &'a [u8],
    offset: usize,
    instructions: Vec<Instruction>,
}

type Read = unsafe extern "C" fn(u64, *mut u8, u64, &mut Listing) -> u64;
type Print = unsafe extern "C" fn(*const c_char, &mut Listing);
type Annotate = extern "C" fn(u64, &mut Listing);
type Create = unsafe extern "C" fn(*const c_char, Read, Print, Annotate, &mut u64) -> u32;
type Disassemble = unsafe extern "C" fn(u64, u64, &mut Listing, &mut u64) -> u32;

unsafe extern "C" fn read(from: u64, to: *mut u8, size: u64, listing: &mut Listing) -> u64 {
    let rest = &listing.code[from as usize..];
    let size = rest.len().min(size as usize);
    // SAFETY: comgr has room for the size that it asked for.
    unsafe { to.copy_from(rest.as_ptr(), size) };
    size as u64
}

unsafe extern "C" fn print(text: *const c_char, listing: &mut Listing) {
    // SAFETY: comgr passes a C string.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy().trim().into();
    listing.instructions.push(Instruction { offset: listing.offset, text });
}

extern "C" fn annotate(_: u64, _: &mut Listing) {}

/// The instructions of assembly text, in the disassembler's form. Each counts as one word.
fn read_assembly(text: &str) -> Vec<Instruction> {
    let mut labels = HashMap::new();
    let mut lines = Vec::new();
    for line in text.lines().filter_map(|line| line.split(';').next()) {
        if let Some(label) = line.trim_end().strip_suffix(':') {
            labels.insert(label, lines.len());
        } else if line.strip_prefix('\t').is_some_and(|rest| rest.starts_with(char::is_alphabetic)) {
            lines.push(line.trim());
        }
    }
    let instruction = |(index, line): (usize, &str)| {
        let branch = line.split_once(' ').and_then(|(name, label)| Some((name, labels.get(label)?)));
        let text = branch.map_or(line.into(), |(name, to)| format!("{name} {}", to.wrapping_sub(index + 1) as u16));
        Instruction { offset: 4 * index, text }
    };
    lines.into_iter().enumerate().map(instruction).collect()
}

/// The instructions of `image`. hiprtc must have compiled something, so that comgr is loaded. Its stand-in gives Clang's
/// assembly text instead.
pub fn disassemble(image: &[u8], gfx: &str) -> Vec<Instruction> {
    let Ok(file) = object::File::parse(image) else { return read_assembly(&String::from_utf8_lossy(image)) };
    let code = file.section_by_name(".text").unwrap().data().unwrap();
    let mut listing = Listing { code, offset: 0, instructions: Vec::new() };
    let target = CString::new(format!("amdgcn-amd-amdhsa--{gfx}")).unwrap();
    // SAFETY: comgr is loaded already, and the types are those of amd_comgr.h.
    unsafe {
        let comgr = Library::new("libamd_comgr.so.2").or_else(|_| Library::new("libamd_comgr.so.3")).unwrap();
        let create = comgr.get::<Create>("amd_comgr_create_disassembly_info").unwrap();
        let next = comgr.get::<Disassemble>("amd_comgr_disassemble_instruction").unwrap();
        let mut info = 0;
        assert_eq!(create(target.as_ptr(), read, print, annotate, &mut info), 0, "comgr does not know {gfx}");
        while listing.offset < code.len() {
            let mut size = 0;
            let status = next(info, listing.offset as u64, &mut listing, &mut size);
            assert_eq!(status, 0, "no instruction at offset {}", listing.offset);
            listing.offset += size as usize;
        }
    }
    listing.instructions
}

/// The shortest loop that has a matrix instruction.
pub fn main_loop(instructions: &[Instruction]) -> Option<&[Instruction]> {
    let body = |(last, branch): (usize, &Instruction)| {
        let start = branch.destination().filter(|&start| start <= branch.offset)?;
        Some(&instructions[instructions.partition_point(|it| it.offset < start)..=last])
    };
    let loops = instructions.iter().enumerate().filter_map(body);
    loops.filter(|body| body.iter().any(Instruction::is_matrix)).min_by_key(|body| body.len())
}
