//! Parses a GGUF header, checking every count before anything is allocated for it.

use std::collections::BTreeMap;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::checkpoint::TensorType;
use crate::checkpoint::file::{WeightFile, first_bytes};

/// The memory that a header may take. Llama 3's 400,000 tokens and merges take a third of it.
const MAX_MEMORY: u64 = 64 << 20;
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_NAME_BYTES: usize = 512;

/// The type codes of metadata values.
pub(super) mod code {
    pub const U8: u32 = 0;
    pub const I8: u32 = 1;
    pub const U16: u32 = 2;
    pub const I16: u32 = 3;
    pub const U32: u32 = 4;
    pub const I32: u32 = 5;
    pub const F32: u32 = 6;
    pub const BOOL: u32 = 7;
    pub const TEXT: u32 = 8;
    pub const ARRAY: u32 = 9;
    pub const U64: u32 = 10;
    pub const I64: u32 = 11;
    pub const F64: u32 = 12;
}

/// Everything in a file but the tensors' bytes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Header {
    /// The file starts with `PWRI` instead of `GGUF`.
    pub powerinfer: bool,
    /// Keys and their values.
    pub metadata: Metadata,
    /// The tensors, in the order of their bytes when written.
    pub tensors: Vec<TensorInfo>,
}

/// A tensor as a file names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    /// Such as `blk.0.ffn_up.weight`.
    pub name: String,
    /// Outermost first, as everywhere else here. The file has them the other way round.
    pub shape: Vec<usize>,
    /// How it is stored.
    pub kind: TensorType,
}

/// A header's keys and values.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata(pub BTreeMap<String, Value>);

/// A metadata value. Numbers of all widths are read into these.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// Written as `u32`, which llama.cpp expects, if it fits.
    Int(i64),
    /// Written as `f32`.
    Float(f32),
    /// A flag.
    Bool(bool),
    /// A string.
    Text(String),
    /// Written as `i32`. Arrays of flags are read as this too.
    Ints(Vec<i64>),
    /// Written as `f32`.
    Floats(Vec<f32>),
    /// Strings.
    Texts(Vec<String>),
}

impl Value {
    pub(super) fn int(&self) -> Option<i64> {
        if let Self::Int(value) = *self { Some(value) } else { None }
    }

    pub(super) fn flag(&self) -> Option<bool> {
        if let Self::Bool(value) = *self { Some(value) } else { None }
    }

    pub(super) fn text(&self) -> Option<&str> {
        if let Self::Text(value) = self { Some(value) } else { None }
    }
}

impl Metadata {
    /// Sets a key.
    pub fn set(&mut self, key: impl Into<String>, value: Value) {
        self.0.insert(key.into(), value);
    }

    /// Looks up a key.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    /// Looks up a key that may be absent, but must not hold something that `view` rejects.
    pub(super) fn view<'a, T>(
        &'a self,
        key: &str,
        view: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let unsupported =
            || format!("the key {key:?} has an unsupported value; convert the model again");
        self.get(key).map(|value| view(value).with_context(unsupported)).transpose()
    }

    pub(super) fn alignment(&self) -> Result<u64> {
        let valid = |value: &Value| {
            u32::try_from(value.int()?).ok().filter(|alignment| alignment.is_power_of_two())
        };
        Ok(self.view("general.alignment", valid)?.unwrap_or(32).into())
    }
}

impl TensorInfo {
    /// The tensor's size in the file.
    ///
    /// # Errors
    /// The shape is empty or enormous, or its rows are not whole blocks.
    pub fn bytes(&self) -> Result<u64> {
        let Self { name, shape, kind } = self;
        let bytes = shape.split_last().and_then(|(&row, outer)| {
            outer.iter().try_fold(kind.bytes(row)? as u64, |size, &n| size.checked_mul(n as u64))
        });
        bytes.filter(|&bytes| bytes > 0 && shape.len() <= 4).with_context(|| {
            format!(
                "the tensor {name:?} cannot be {kind:?} of shape {shape:?}; convert the model again"
            )
        })
    }
}

impl Header {
    /// Reads one file's header as it stands, whatever its architecture.
    ///
    /// # Errors
    /// The file is unreadable, truncated or malformed, or has a tensor of an unsupported type.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self::read(&WeightFile::open(path.as_ref())?)?.0)
    }

    /// Reads a header from the start of a stream.
    pub(crate) fn parse(input: impl Read) -> Result<Self> {
        Ok(Parser { input, at: 0, budget: MAX_MEMORY }.header()?.0)
    }

    /// Returns the header and each tensor's place in the file.
    pub(super) fn read(source: &WeightFile) -> Result<(Self, Vec<Range<u64>>)> {
        let parsed =
            source.read_start(|input| Parser { input, at: 0, budget: MAX_MEMORY }.header());
        let (header, extents) = parsed.with_context(|| format!("cannot use {source}"))?;
        match extents.iter().map(|extent| extent.end).max() {
            Some(end) if end > source.len => Err(source.truncated(end)),
            _ => Ok((header, extents)),
        }
    }
}

/// Whether `path` is a file that starts as a GGUF file does.
pub fn is_file(path: &Path) -> bool {
    first_bytes(path).is_ok_and(|start| start.starts_with(b"GGUF") || start.starts_with(b"PWRI"))
}

struct Parser<R> {
    input: R,
    at: u64,
    /// How much more memory the header may take.
    budget: u64,
}

impl<R: Read> Parser<R> {
    fn header(&mut self) -> Result<(Header, Vec<Range<u64>>)> {
        let powerinfer = match &self.bytes()? {
            b"GGUF" => false,
            b"PWRI" => true,
            _ => bail!("it does not start as a GGUF file does; download it again"),
        };
        match self.u32()? {
            2 | 3 => {}
            0x0200_0000 | 0x0300_0000 => bail!("it is big-endian; use a little-endian GGUF file"),
            version => bail!("it has GGUF version {version}, not 2 or 3; convert the model again"),
        }
        let (tensors, keys) = (self.u64()?, self.u64()?);
        ensure!(
            tensors <= MAX_ENTRIES && keys <= MAX_ENTRIES,
            "it claims {tensors} tensors and {keys} keys, over the limit of {MAX_ENTRIES}; download it again"
        );

        let mut header = Header { powerinfer, ..Header::default() };
        for _ in 0..keys {
            let (key, code) = (self.name()?, self.u32()?);
            let value = self.value(code).with_context(|| format!("at the key {key:?}"))?;
            ensure!(
                header.metadata.get(&key).is_none(),
                "it repeats the key {key:?}; download it again"
            );
            header.metadata.set(key, value);
        }
        let mut offsets = Vec::new();
        for _ in 0..tensors {
            header.tensors.push(self.tensor()?);
            offsets.push(self.u64()?);
        }
        let extents = place(&header, &offsets, self.at)?;
        Ok((header, extents))
    }

    fn tensor(&mut self) -> Result<TensorInfo> {
        let (name, rank) = (self.name()?, self.u32()?);
        ensure!(rank <= 4, "the tensor {name:?} claims {rank} dimensions; download the file again");
        let mut shape = Vec::new();
        for _ in 0..rank {
            shape.insert(0, self.u64()?.try_into().unwrap_or(usize::MAX));
        }
        let code = self.u32()?;
        let Some(kind) = TensorType::ALL.into_iter().find(|&kind| kind as u32 == code) else {
            bail!(
                "the tensor {name:?} has the unsupported type {}; use a file of another type, such as Q4_K_M, or {}",
                unsupported_type(code),
                crate::spec::PLUG_IN
            );
        };
        Ok(TensorInfo { name, shape, kind })
    }

    fn value(&mut self, code: u32) -> Result<Value> {
        Ok(match code {
            code::F32 | code::F64 => Value::Float(self.float(code)?),
            code::BOOL => Value::Bool(self.int(code)? != 0),
            code::TEXT => Value::Text(self.text()?),
            code::ARRAY => match self.u32()? {
                code @ (code::F32 | code::F64) => Value::Floats(self.array(|p| p.float(code))?),
                code::TEXT => Value::Texts(self.array(Self::text)?),
                code::ARRAY => bail!("arrays of arrays are not supported; convert the model again"),
                code => Value::Ints(self.array(|parser| parser.int(code))?),
            },
            _ => Value::Int(self.int(code)?),
        })
    }

    fn array<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let count = self.u64()?;
        self.charge(count.saturating_mul(size_of::<T>() as u64))?;
        let mut items = Vec::with_capacity(count as usize);
        for _ in 0..count {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn int(&mut self, code: u32) -> Result<i64> {
        Ok(match code {
            code::U8 | code::BOOL => u8::from_le_bytes(self.bytes()?).into(),
            code::I8 => i8::from_le_bytes(self.bytes()?).into(),
            code::U16 => u16::from_le_bytes(self.bytes()?).into(),
            code::I16 => i16::from_le_bytes(self.bytes()?).into(),
            code::U32 => self.u32()?.into(),
            code::I32 => i32::from_le_bytes(self.bytes()?).into(),
            code::U64 | code::I64 => i64::from_le_bytes(self.bytes()?),
            _ => bail!("there is no value type {code}; download the file again"),
        })
    }

    fn float(&mut self, code: u32) -> Result<f32> {
        Ok(match code {
            code::F32 => f32::from_le_bytes(self.bytes()?),
            _ => f64::from_le_bytes(self.bytes()?) as f32,
        })
    }

    fn name(&mut self) -> Result<String> {
        let name = self.text()?;
        ensure!(
            name.len() <= MAX_NAME_BYTES,
            "it has a name of {} bytes; download it again",
            name.len()
        );
        Ok(name)
    }

    fn text(&mut self) -> Result<String> {
        let length = self.u64()?;
        // Allocators round small sizes up.
        self.charge(length.max(32))?;
        let mut bytes = vec![0; length as usize];
        self.fill(&mut bytes)?;
        String::from_utf8(bytes).or_else(|error| {
            self.charge(3 * length)?;
            Ok(String::from_utf8_lossy(error.as_bytes()).into_owned())
        })
    }

    fn charge(&mut self, bytes: u64) -> Result<()> {
        self.budget = self.budget.checked_sub(bytes).with_context(|| {
            format!(
                "its header claims over the limit of {} MiB; download it again",
                MAX_MEMORY >> 20
            )
        })?;
        Ok(())
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.at += bytes.len() as u64;
        self.input.read_exact(bytes).map_err(|error| match error.kind() {
            std::io::ErrorKind::UnexpectedEof => {
                anyhow!("it is cut short inside its header; delete it and download it again")
            }
            _ => error.into(),
        })
    }
}

/// Turns offsets, which count from the aligned end of the header, into separate ranges of the file.
fn place(header: &Header, offsets: &[u64], header_end: u64) -> Result<Vec<Range<u64>>> {
    let alignment = header.metadata.alignment()?;
    let data = header_end.next_multiple_of(alignment);
    let mut extents = Vec::new();
    for (tensor, &offset) in header.tensors.iter().zip(offsets) {
        let name = &tensor.name;
        ensure!(
            offset % alignment == 0,
            "the tensor {name:?} is misaligned; download the file again"
        );
        let start = data.saturating_add(offset);
        extents.push(start..start.saturating_add(tensor.bytes()?));
    }
    let mut sorted = Vec::from_iter(extents.iter().zip(&header.tensors));
    sorted.sort_by_key(|(extent, _)| extent.start);
    if let Some(pair) = sorted.windows(2).find(|pair| pair[0].0.end > pair[1].0.start) {
        let (first, second) = (&pair[0].1.name, &pair[1].1.name);
        bail!("its tensors {first:?} and {second:?} overlap; download it again");
    }
    Ok(extents)
}

fn unsupported_type(code: u32) -> String {
    let name = match code {
        9 => "Q8_1",
        15 => "Q8_K",
        24 => "I8",
        25 => "I16",
        26 => "I32",
        27 => "I64",
        28 => "F64",
        40 => "NVFP4",
        _ => return format!("number {code}"),
    };
    name.to_owned()
}
