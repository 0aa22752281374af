//! Sharing calls with an accelerator, and taking them back when it fails.

mod balance;
pub mod device;
mod link;
mod place;
#[cfg(feature = "qnn")]
pub mod qnn;
mod split;
mod stream;

use core::task::Poll;

use pi2_kernels::Matrix;

use self::device::{Fault, Sharing};
pub(crate) use self::link::Device;
use self::link::Link;
use self::split::Split;
use self::stream::Stream;
use crate::error::Error;
use crate::ffn::decode::Decode;
use crate::ffn::job::{Io, Job};
use crate::ffn::model::Bank;
use crate::ffn::{Path, Stats};
use crate::store::{Source, Store};
use crate::workers::Workers;

/// An accelerator that shares an engine's calls.
pub(crate) struct Attached {
    link: Link,
    split: Split,
    stream: Stream,
    pub required: bool,
    /// The counts as the call began, for when the CPU has to repeat it.
    pub before: Option<Stats>,
}

impl Attached {
    /// Loads `device` with the neurons that the profile expects most.
    pub fn new<R: Source>(
        device: Device,
        Sharing { share, required }: Sharing,
        (store, banks): (&mut Store<R>, &mut [Bank]),
        workers: &dyn Workers,
    ) -> Result<Self, Error> {
        if !share.is_none_or(|share| (0.0..=1.0).contains(&share)) {
            return Err(Error::Invalid("an accelerator's share must lie from 0 to 1"));
        }
        let mut link = Link::new(device);
        place::place(&mut link, (store, banks), share.unwrap_or(1.0), workers)?;
        let (split, stream) = (Split::new(&link, banks, share), Stream::default());
        Ok(Self { link, split, stream, required, before: None })
    }

    /// Advances a call, unless it is for the CPU alone.
    pub fn poll<R: Source + Send>(
        &mut self,
        path: Path,
        job: &Job,
        io: &mut Io<R>,
        decode: &mut Decode,
        out: &mut [f32],
    ) -> Option<Result<Poll<()>, Error>> {
        let Self { link, split, stream, before, .. } = self;
        link.awaited = false;
        if before.is_none() {
            // What a cancelled call left in flight.
            match link.drain(io.store.now()) {
                Ok(Poll::Ready(())) => *before = Some(*io.stats),
                other => return Some(other.map_err(Error::from)),
            }
        }
        match path {
            Path::Decode => Some(split.poll(link, job, io, decode, out)),
            Path::Prefill => {
                stream::takes(link, job.banks).then(|| stream.poll(link, job, io, out))
            }
        }
    }

    /// Waits for the device, if that is what the call waits for.
    pub fn idle(&mut self) -> bool {
        self.link.awaited.then(|| self.link.device.idle()).is_some()
    }

    /// Forgets the call.
    pub fn finish(&mut self) {
        self.before = None;
        self.split.reset();
        self.stream.reset();
    }

    /// [`Accelerator::multiply`](device::Accelerator::multiply), once nothing is in flight.
    pub fn multiply<R: Source>(
        &mut self,
        store: &Store<R>,
        (matrix, x): (Matrix, &[f32]),
        out: &mut [f32],
        workers: &dyn Workers,
    ) -> Result<bool, Fault> {
        while self.link.drain(store.now())?.is_pending() {
            self.link.device.idle();
        }
        self.link.device.multiply(matrix, x, out, workers)
    }
}
