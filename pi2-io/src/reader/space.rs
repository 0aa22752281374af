//! A next-fit allocator of runs of equal units.

use super::queue::Array;

pub(super) struct Space {
    /// One bit for each unit, set while it is taken.
    taken: Array<u64>,
    units: usize,
    free: usize,
    cursor: usize,
    /// The shortest run known not to fit, so that asking again costs nothing.
    too_long: usize,
}

impl Space {
    /// `taken` must be all zeros, with a bit for each unit.
    pub fn new(taken: Array<u64>, units: usize) -> Self {
        Self { taken, units, free: units, cursor: 0, too_long: usize::MAX }
    }

    pub fn units(&self) -> usize {
        self.units
    }

    pub fn free(&self) -> usize {
        self.free
    }

    /// Takes a run of `len` units, at least one, and returns its start.
    pub fn take(&mut self, len: usize) -> Option<usize> {
        if len > self.free || len >= self.too_long {
            return None;
        }
        let Some(start) = self.find(self.cursor, len).or_else(|| self.find(0, len)) else {
            self.too_long = len;
            return None;
        };
        self.flip(start, len);
        self.free -= len;
        self.cursor = start + len;
        Some(start)
    }

    pub fn give_back(&mut self, start: usize, len: usize) {
        self.flip(start, len);
        self.free += len;
        self.too_long = usize::MAX;
        if self.free == self.units {
            // From the start, any set of runs that sums to the whole fits.
            self.cursor = 0;
        }
    }

    fn find(&self, mut start: usize, len: usize) -> Option<usize> {
        loop {
            start = self.next(start, self.units, false);
            if start + len > self.units {
                return None;
            }
            let end = self.next(start, start + len, true);
            if end == start + len {
                return Some(start);
            }
            start = end;
        }
    }

    /// The first unit in `at..end` that is taken (or free), or else `end`.
    fn next(&self, mut at: usize, end: usize, taken: bool) -> usize {
        while at < end {
            let word = if taken { self.taken[at / 64] } else { !self.taken[at / 64] };
            let rest = word >> (at % 64);
            if rest != 0 {
                return end.min(at + rest.trailing_zeros() as usize);
            }
            at = (at / 64 + 1) * 64;
        }
        end
    }

    fn flip(&mut self, mut at: usize, len: usize) {
        let end = at + len;
        while at < end {
            let bits = (64 - at % 64).min(end - at);
            self.taken[at / 64] ^= (u64::MAX >> (64 - bits)) << (at % 64);
            at += bits;
        }
    }
}
