//! From a caller's arguments to the addresses of a call, with every check that makes running it sound.

use std::fmt;

use super::{Access, Call, Operand, Packed, Packing, Scalars, unknown_name};
use crate::device::{Address, Buffer, Device, DeviceName, Stream};
use crate::tensor::{TensorDesc, VECTOR_BYTES};
use crate::{Result, invalid, require};

/// What errors call the workspace.
const WORKSPACE: &str = "the workspace";

/// A tensor that a caller passes.
#[derive(Clone, Copy)]
pub struct TensorRef<'a> {
    /// The device that it is on.
    pub device: DeviceName,
    /// Its type, shape and strides.
    pub desc: TensorDesc,
    /// Its first element.
    pub address: Address,
    /// The buffer that holds it, if that is ours. A binder orders the run after the buffer's other uses.
    pub owner: Option<&'a Buffer>,
}

impl fmt::Debug for TensorRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.desc, self.device)
    }
}

/// What a caller passes under one name.
#[derive(Clone, Copy, Debug)]
pub enum Argument<'a> {
    /// A tensor that may only be read.
    Input(TensorRef<'a>),
    /// A tensor that may be written.
    Output(TensorRef<'a>),
    /// Constant weights from [`Plan::pack`](super::Plan::pack).
    Packed(&'a Packed),
}

impl<'a> Argument<'a> {
    fn kind(&self) -> &'static str {
        match self {
            Self::Input(_) => "an input",
            Self::Output(_) => "an output",
            Self::Packed(_) => "packed weights",
        }
    }

    fn owner(&self) -> Option<&'a Buffer> {
        match *self {
            Self::Input(tensor) | Self::Output(tensor) => tensor.owner,
            Self::Packed(packed) => Some(&packed.buffer),
        }
    }
}

/// A range of memory that a run touches.
#[derive(Clone, Copy)]
pub struct Span {
    /// The first byte.
    pub address: Address,
    /// The length.
    pub bytes: usize,
}

impl Span {
    /// The number of bytes that are in both.
    #[inline]
    pub fn overlap(self, other: Self) -> usize {
        let end = |span: Self| span.address.0.saturating_add(span.bytes);
        end(self).min(end(other)).saturating_sub(self.address.0.max(other.address.0))
    }

    /// Fails if this span, which is called `name`, overlaps the other.
    #[inline]
    pub fn require_apart(self, name: &str, other: Self, other_name: &str) -> Result<()> {
        match self.overlap(other) {
            0 => Ok(()),
            bytes => {
                Err(invalid(name, format_args!("apart from {other_name}"), format_args!("an overlap of {bytes} bytes")))
            }
        }
    }
}

/// One tensor that every run must be given.
#[derive(Clone, Debug)]
pub struct Parameter {
    /// What callers know it by.
    pub name: &'static str,
    /// What it must be.
    pub desc: TensorDesc,
    /// Whether a run writes it.
    pub is_output: bool,
    /// The form that it must have, if it is passed as packed weights.
    packing: Option<Packing>,
    bytes: usize,
}

impl Parameter {
    /// A tensor that is passed as it is.
    pub fn new(name: &'static str, desc: TensorDesc, is_output: bool) -> Self {
        Self { name, desc, is_output, packing: None, bytes: desc.span_bytes() }
    }

    /// The parameters of a problem whose packed operand has the form `packing`. Folded operands are part of that.
    pub(super) fn of_operands(operands: &[Operand], packing: Option<&Packing>) -> Vec<Self> {
        let parameter = |operand: &Operand| {
            let plain = Self::new(operand.name, operand.desc, operand.is_output());
            match packing.filter(|_| operand.access == Access::Packed) {
                Some(packing) => Self { packing: Some(packing.clone()), bytes: packing.bytes, ..plain },
                None => plain,
            }
        };
        operands.iter().filter(|operand| operand.access != Access::Folded).map(parameter).collect()
    }

    fn kind(&self) -> &'static str {
        match self {
            Self { packing: Some(_), .. } => "packed weights",
            Self { is_output: true, .. } => "an output",
            Self { is_output: false, .. } => "an input",
        }
    }

    /// The one argument that has its name.
    fn find<'a>(&self, arguments: &[(&str, Argument<'a>)]) -> Result<Argument<'a>> {
        let mut given = arguments.iter().filter(|(name, _)| *name == self.name);
        let fault = match (given.next(), given.next()) {
            (None, _) => "nothing",
            (Some(_), Some(_)) => "it twice",
            (Some((_, argument)), None) if argument.kind() != self.kind() => argument.kind(),
            (Some(&(_, argument)), None) => return Ok(argument),
        };
        Err(invalid(self.name, format_args!("given once, as {}", self.kind()), fault))
    }
}

/// Checks the arguments of a run against what a plan or a program expects, and gives their addresses by name.
///
/// It trusts each argument to be what it says, so running with the result stays `unsafe`.
#[derive(Clone)]
pub struct Binder {
    device: Device,
    /// The inputs, and then the outputs.
    parameters: Vec<Parameter>,
    workspace_bytes: usize,
}

/// Arguments that have passed a [`Binder`]'s checks.
pub struct Binding<'a> {
    stream: &'a Stream,
    tensors: Vec<(&'static str, Address)>,
    workspace: Address,
    /// The workspace, if the caller gave none. It is freed in the stream's order.
    _allocated: Option<Buffer>,
}

impl Binding<'_> {
    /// Adds an input that the library itself holds, such as a constant.
    pub fn add_input(&mut self, name: &'static str, buffer: &Buffer) -> Result<()> {
        buffer.before_read(self.stream)?;
        self.tensors.push((name, buffer.address()));
        Ok(())
    }

    /// The call with these tensors and `scalars`.
    pub fn call<'a>(&'a self, scalars: &'a Scalars) -> Call<'a> {
        Call { stream: self.stream, tensors: &self.tensors, scalars, workspace: self.workspace }
    }
}

impl Binder {
    /// A binder for runs on `device` that take these tensors and this much scratch memory.
    pub fn new(device: &Device, mut parameters: Vec<Parameter>, workspace_bytes: usize) -> Self {
        parameters.sort_by_key(|parameter| parameter.is_output);
        Self { device: device.clone(), parameters, workspace_bytes }
    }

    /// The inputs, and then the outputs.
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// Binds arguments by name, and orders `stream` after the earlier uses of their buffers.
    ///
    /// It checks names, directions, devices, types, shapes, strides, alignment and overlap. If a workspace is needed and
    /// none is given, it allocates one.
    pub fn bind<'a>(
        &self,
        stream: &'a Stream,
        arguments: &[(&str, Argument)],
        workspace: Option<&TensorRef>,
    ) -> Result<Binding<'a>> {
        self.check_device("the stream", stream.device().name())?;
        let names = || self.parameters.iter().map(|parameter| parameter.name);
        if let Some((stray, _)) = arguments.iter().find(|(name, _)| names().all(|known| known != *name)) {
            return Err(unknown_name("tensor", stray, names()));
        }
        let mut tensors = Vec::with_capacity(self.parameters.len());
        for parameter in &self.parameters {
            let address = self.check_argument(parameter, parameter.find(arguments)?)?;
            tensors.push((parameter.name, address));
        }

        let given = workspace.filter(|_| self.workspace_bytes > 0);
        let mut allocated = None;
        let workspace = match given {
            Some(tensor) => self.check_workspace(tensor)?,
            None if self.workspace_bytes == 0 => Address::NULL,
            None => allocated.insert(Buffer::uninitialized(stream, self.workspace_bytes)?).address(),
        };
        self.check_addresses(&tensors, workspace)?;

        for (_, argument) in arguments {
            match (argument, argument.owner()) {
                (Argument::Output(_), Some(buffer)) => buffer.before_write(stream)?,
                (_, Some(buffer)) => buffer.before_read(stream)?,
                (_, None) => {}
            }
        }
        if let Some(buffer) = given.and_then(|tensor| tensor.owner) {
            buffer.before_write(stream)?;
        }
        Ok(Binding { stream, tensors, workspace, _allocated: allocated })
    }

    /// Binds bare addresses in the order of [`parameters`](Self::parameters), for a caller that has compared the
    /// descriptions itself. It checks their number, alignment and overlap.
    pub fn bind_addresses<'a>(
        &self,
        stream: &'a Stream,
        addresses: impl ExactSizeIterator<Item = Address>,
        workspace: Address,
    ) -> Result<Binding<'a>> {
        self.check_device("the stream", stream.device().name())?;
        let count = self.parameters.len();
        require(addresses.len() == count, "the number of addresses", count, addresses.len())?;
        if let Some(packed) = self.parameters.iter().find(|parameter| parameter.packing.is_some()) {
            return Err(invalid(packed.name, "given by name, as packed weights", "a bare address"));
        }
        let tensors = Vec::from_iter(self.parameters.iter().map(|parameter| parameter.name).zip(addresses));
        self.check_addresses(&tensors, workspace)?;
        Ok(Binding { stream, tensors, workspace, _allocated: None })
    }

    #[inline]
    fn check_device(&self, what: &str, device: DeviceName) -> Result<()> {
        require(device == self.device.name(), format_args!("the device of {what}"), self.device.name(), device)
    }

    /// Compares an argument of the right kind with its parameter, and returns its address.
    fn check_argument(&self, parameter: &Parameter, argument: Argument) -> Result<Address> {
        let Parameter { name, desc, .. } = parameter;
        match argument {
            Argument::Input(tensor) | Argument::Output(tensor) => {
                self.check_device(name, tensor.device)?;
                require(desc.same_elements(&tensor.desc), name, desc, tensor.desc)?;
                Ok(tensor.address)
            }
            Argument::Packed(Packed { packing, buffer }) => {
                self.check_device(name, buffer.device().name())?;
                if let Some(ours) = parameter.packing.as_ref().filter(|ours| *ours != packing) {
                    let expected = format_args!("packed as {} (pack the weights with this plan)", ours.format);
                    return Err(invalid(name, expected, &packing.format));
                }
                Ok(buffer.address())
            }
        }
    }

    fn check_workspace(&self, TensorRef { device, desc, address, .. }: &TensorRef) -> Result<Address> {
        self.check_device(WORKSPACE, *device)?;
        let bytes = self.workspace_bytes;
        let is_packed = desc.bytes() == desc.span_bytes() && !desc.may_overlap_itself();
        let expected = format_args!("a packed tensor of at least {bytes} bytes");
        require(is_packed && desc.bytes() >= bytes, WORKSPACE, expected, desc)?;
        Ok(*address)
    }

    /// Checks that each address is aligned, and that nothing which is written overlaps anything else.
    fn check_addresses(&self, tensors: &[(&'static str, Address)], workspace: Address) -> Result<()> {
        let span = |index: usize| Span { address: tensors[index].1, bytes: self.parameters[index].bytes };
        let workspace = Span { address: workspace, bytes: self.workspace_bytes };
        check_alignment(WORKSPACE, workspace, VECTOR_BYTES)?;
        for (index, Parameter { name, desc, is_output, .. }) in self.parameters.iter().enumerate() {
            // Only GPU kernels are specialised on a tensor's alignment.
            let alignment = if self.device.is_gpu() { desc.alignment() } else { desc.dtype().size() };
            check_alignment(name, span(index), alignment)?;
            span(index).require_apart(name, workspace, WORKSPACE)?;
            if *is_output {
                // The inputs come first, so every output meets all of them.
                for (earlier, parameter) in self.parameters[..index].iter().enumerate() {
                    span(index).require_apart(name, span(earlier), parameter.name)?;
                }
            }
        }
        Ok(())
    }
}

/// `alignment` is a power of two. An empty span may have any address.
#[inline]
fn check_alignment(name: &str, Span { address: Address(address), bytes }: Span, alignment: usize) -> Result<()> {
    if bytes == 0 || (address != 0 && address & (alignment - 1) == 0) {
        return Ok(());
    }
    require(address != 0, name, format_args!("the address of {bytes} bytes"), "null")?;
    let reason = if name == WORKSPACE { "" } else { ", as it was described to the plan" };
    Err(invalid(name, format_args!("aligned to {alignment} bytes{reason}"), format_args!("the address {address:#x}")))
}

#[test]
fn bare_addresses_are_checked_for_number_alignment_and_overlap() -> Result<()> {
    let device = Device::cpu(&Default::default())?;
    let stream = Stream::new(&device)?;
    let desc = TensorDesc::new(crate::tensor::DType::F32, &[4])?;
    let parameters = [("y", true), ("a", false), ("b", false)].map(|(name, output)| Parameter::new(name, desc, output));
    let binder = Binder::new(&device, parameters.into(), 32);
    let bind = |addresses: &[usize], workspace| {
        binder.bind_addresses(&stream, addresses.iter().copied().map(Address), Address(workspace))
    };
    let refusal = |addresses: &[usize], workspace| bind(addresses, workspace).err().map(|it| it.to_string()).unwrap();

    assert_eq!(bind(&[64, 64, 80], 96)?.tensors, [("a", Address(64)), ("b", Address(64)), ("y", Address(80))]);
    assert_eq!(refusal(&[64, 64], 96), "the number of addresses must be 3, got 2");
    assert_eq!(refusal(&[64, 68, 80], 96), "y must be apart from b, got an overlap of 4 bytes");
    assert_eq!(refusal(&[64, 64, 80], 48), "a must be apart from the workspace, got an overlap of 16 bytes");
    assert_eq!(refusal(&[64, 0, 80], 96), "b must be the address of 16 bytes, got null");
    assert_eq!(refusal(&[64, 64, 80], 100), "the workspace must be aligned to 16 bytes, got the address 0x64");
    assert!(refusal(&[62, 64, 80], 96).starts_with("a must be aligned to 4 bytes"));
    Ok(())
}
