//! Sharing calls with an accelerator, and taking them back when it fails.

mod balance;
pub mod device;
mod feed;
mod link;
mod place;
#[cfg(feature = "qnn")]
pub mod qnn;
mod split;
mod stream;

use core::task::Poll;

use pi2_io::{Clock, Reader, Storage};
use pi2_kernels::Matrix;

use self::link::{Device, Link};
use self::split::Split;
use self::stream::Stream;
use crate::accel::device::{Accelerator, Fault, Sharing};
use crate::engine::Engine;
use crate::error::{Error, expect};
use crate::ffn::decode::Decode;
use crate::ffn::job::{Io, Job};
use crate::ffn::{Path, Stats};
use crate::workers::Workers;

/// An engine's accelerator, or the reason why it no longer has one.
#[derive(Default)]
pub(crate) struct Offload {
    attached: Option<Attached>,
    fault: Option<Fault>,
}

struct Attached {
    link: Link,
    required: bool,
    split: Split,
    stream: Stream,
    /// The counts as the call began, for when the CPU has to repeat it.
    before: Option<Stats>,
}

/// What the device needs of a call beyond its [`Job`].
#[derive(Clone, Copy)]
pub(crate) struct Layer<'a> {
    pub input: &'a [f32],
    /// The id of its first bank.
    pub first: usize,
}

impl Offload {
    /// Advances a call, unless it is for the CPU alone.
    pub fn poll<S: Storage + Send, C: Clock + Send>(
        &mut self,
        (path, layer): (Path, Layer),
        job: &Job,
        io: &mut Io<S, C>,
        decode: &mut Decode,
        out: &mut [f32],
    ) -> Option<Result<Poll<()>, Error>> {
        let Attached { link, split, stream, before, .. } = self.attached.as_mut()?;
        link.awaited = false;
        let streams = path == Path::Prefill && stream::takes(link, job.banks);
        if before.is_none() {
            if !streams {
                stream.feed.release(io.reader);
            }
            // What a cancelled call left in flight.
            match link.drain(io.reader.now()) {
                Ok(Poll::Ready(())) => *before = Some(*io.stats),
                other => return Some(other.map_err(Error::from)),
            }
        }
        match path {
            Path::Decode => Some(split.poll(link, layer, job, io, decode, out)),
            Path::Prefill => streams.then(|| stream.poll(link, layer, job, io, out)),
        }
    }

    /// Waits for the device, if that is what the call waits for.
    pub fn idle(&mut self) -> bool {
        let awaited = self.attached.as_mut().filter(|it| it.link.awaited);
        awaited.map(|it| it.link.device.idle()).is_some()
    }

    /// Forgets the call.
    pub fn finish(&mut self) {
        if let Some(it) = &mut self.attached {
            it.before = None;
            it.split.reset();
            it.stream.reset();
        }
    }

    /// Lets go of the read that was kept for the next layer.
    pub fn release_read<S: Storage, C: Clock>(&mut self, reader: &mut Reader<S, C>) {
        self.attached.iter_mut().for_each(|it| it.stream.feed.release(reader));
    }
}

impl<S: Storage, C: Clock> Engine<S, C> {
    /// As [`attach_static`](Self::attach_static), for an accelerator that the engine will own.
    ///
    /// # Errors
    /// The same.
    #[cfg(feature = "std")]
    pub fn attach(
        &mut self,
        accelerator: impl Accelerator + 'static,
        sharing: Sharing,
        workers: &dyn Workers,
    ) -> Result<(), Error> {
        self.attach_device(Device::Owned(Box::new(accelerator)), sharing, workers)
    }

    /// Shares every later call with `accelerator`, in place of any earlier one. It is loaded now
    /// with the neurons that the profile expects most, as many as it has room for.
    ///
    /// # Errors
    /// [`Error::Accelerator`] if it fails or can take no part of this pack, [`Error::Io`], or
    /// [`Error::Invalid`] for a share outside 0 to 1. The engine then runs on the CPU.
    pub fn attach_static(
        &mut self,
        accelerator: &'static mut dyn Accelerator,
        sharing: Sharing,
        workers: &dyn Workers,
    ) -> Result<(), Error> {
        self.attach_device(Device::Static(accelerator), sharing, workers)
    }

    fn attach_device(
        &mut self,
        device: Device,
        Sharing { share, required }: Sharing,
        workers: &dyn Workers,
    ) -> Result<(), Error> {
        self.detach();
        self.offload.fault = None;
        if !share.is_none_or(|share| (0.0..=1.0).contains(&share)) {
            return Err(Error::Invalid("an accelerator's share must lie from 0 to 1"));
        }
        let mut link = Link::new(device);
        let placed = self.place(&mut link, share, workers);
        self.abandon();
        placed?;
        let (split, stream) = (Split::new(&link, self.model.banks, share), Stream::default());
        self.offload.attached = Some(Attached { link, required, split, stream, before: None });
        Ok(())
    }

    /// Releases the accelerator, if there is one, and leaves every later call to the CPU.
    pub fn detach(&mut self) {
        self.abandon();
        self.offload.attached = None;
    }

    /// Whether calls are being shared with an accelerator.
    pub fn is_accelerated(&self) -> bool {
        self.offload.attached.is_some()
    }

    /// Why the CPU took over from the accelerator, if it has.
    pub fn accelerator_fault(&self) -> Option<Fault> {
        self.offload.fault
    }

    /// Multiplies the tokens of `x` by a resident matrix on the accelerator, as for attention in
    /// prefill. `false` means that there is none, or that it declined or failed: use
    /// [`matmul`](crate::matmul).
    ///
    /// # Errors
    /// [`Error::Kernels`] if the lengths disagree, and [`Error::Accelerator`] if a
    /// [required](Sharing::required) one fails.
    pub fn multiply(
        &mut self,
        matrix: Matrix,
        x: &[f32],
        out: &mut [f32],
        workers: &dyn Workers,
    ) -> Result<bool, Error> {
        let width = matrix.format().width();
        let tokens = x.len().div_ceil(width);
        expect("length of an input of whole tokens", tokens * width, x.len())?;
        expect("length of the output", tokens.saturating_mul(matrix.rows()), out.len())?;
        if self.running {
            self.abandon();
        }
        let Some(Attached { link, .. }) = &mut self.offload.attached else { return Ok(false) };
        let outcome = loop {
            match link.drain(self.pack.reader().now()) {
                Ok(Poll::Pending) => link.device.idle(),
                Ok(Poll::Ready(())) => break link.device.multiply(matrix, x, out, workers),
                Err(fault) => break Err(fault),
            }
        };
        match outcome {
            Ok(true) => self.stats.accelerated_products += 1,
            Err(fault) if self.fall_back(fault) => return Ok(false),
            _ => {}
        }
        Ok(outcome?)
    }

    /// Gives the accelerator up and forgets the call, unless it is required.
    pub(crate) fn fall_back(&mut self, fault: Fault) -> bool {
        let Some(it) = self.offload.attached.as_ref().filter(|it| !it.required) else {
            return false;
        };
        self.stats = it.before.unwrap_or(self.stats);
        self.offload.fault = Some(fault);
        self.detach();
        true
    }
}
