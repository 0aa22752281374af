//! Finding entries without holding the whole directory.

use super::format::{ENTRY, Entry, Header, PAGE, PAGE_ENTRIES, is_sealed};
use super::retry::{resume, retry};
use crate::reader::stream::{copy, stream};
use crate::{Clock, Error, Part, Reader, Storage};

/// With this many evenly spaced keys at hand, a search of 1,344 entries reads one page.
const FENCES: usize = 64;

#[derive(Clone, Copy)]
struct Page {
    number: Option<usize>,
    bytes: [u8; PAGE],
}

const BLANK: Page = Page { number: None, bytes: [0; PAGE] };

pub(super) struct Directory {
    pub header: Header,
    /// The first key of every `stride`th page.
    fences: [u64; FENCES],
    stride: usize,
    /// Verified pages, each in the place given by its number modulo the length.
    #[cfg(feature = "std")]
    cache: std::vec::Vec<Page>,
    #[cfg(not(feature = "std"))]
    cache: [Page; 1],
}

fn entries<'a>(header: &Header, number: usize, page: &'a [u8; PAGE]) -> &'a [[u8; ENTRY]] {
    &page.as_chunks().0[..PAGE_ENTRIES.min(header.entries - number * PAGE_ENTRIES)]
}

fn check(header: &Header, number: usize, page: &[u8; PAGE]) -> Result<(), Error> {
    let sealed = is_sealed(header.id, header.page_offset(number), page);
    if sealed { Ok(()) } else { Err(Error::Checksum(Part::Directory)) }
}

impl Directory {
    /// Knows no entry yet.
    pub fn unread(header: Header) -> Self {
        Self {
            header,
            fences: [0; FENCES],
            stride: header.pages().div_ceil(FENCES).max(1),
            #[cfg(feature = "std")]
            cache: std::vec![BLANK; header.pages().clamp(1, 512)],
            #[cfg(not(feature = "std"))]
            cache: [BLANK],
        }
    }

    /// Reads the whole directory once, checking every entry and their order.
    pub fn load<S: Storage, C: Clock>(
        reader: &mut Reader<S, C>,
        header: Header,
    ) -> Result<Self, Error> {
        let mut this = Self::unread(header);
        let mut previous = None;
        resume(|number| {
            let mut page = [0; PAGE];
            stream(reader, header.page_offset(*number)..header.size, |offset, mut bytes| {
                let mut filled = (offset % PAGE as u64) as usize;
                while let Some(part) = bytes.split_off(..bytes.len().min(PAGE - filled))
                    && !part.is_empty()
                {
                    page[filled..][..part.len()].copy_from_slice(part);
                    filled = (filled + part.len()) % PAGE;
                    if filled == 0 {
                        this.admit(*number, &page, &mut previous)?;
                        *number += 1;
                    }
                }
                Ok(())
            })
        })?;
        Ok(this)
    }

    fn admit(
        &mut self,
        number: usize,
        page: &[u8; PAGE],
        previous: &mut Option<u64>,
    ) -> Result<(), Error> {
        check(&self.header, number, page)?;
        let entries = entries(&self.header, number, page);
        for entry in entries {
            Entry::decode(entry, &self.header)?;
            let key = Some(Entry::key_of(entry));
            if core::mem::replace(previous, key) >= key {
                return Err(Error::Malformed(Part::Directory));
            }
        }
        if number.is_multiple_of(self.stride) {
            self.fences[number / self.stride] = Entry::key_of(&entries[0]);
        }
        let place = number % self.cache.len();
        self.cache[place] = Page { number: Some(number), bytes: *page };
        Ok(())
    }

    fn page<S: Storage, C: Clock>(
        &mut self,
        reader: &mut Reader<S, C>,
        number: usize,
    ) -> Result<&[[u8; ENTRY]], Error> {
        let place = number % self.cache.len();
        let page = &mut self.cache[place];
        if page.number != Some(number) {
            page.number = None;
            retry(|| {
                copy(reader, self.header.page_offset(number), &mut page.bytes)?;
                check(&self.header, number, &page.bytes)
            })?;
            page.number = Some(number);
        }
        Ok(entries(&self.header, number, &page.bytes))
    }

    /// The entry at `position` in key order, which must be less than the count.
    pub fn get<S: Storage, C: Clock>(
        &mut self,
        reader: &mut Reader<S, C>,
        position: usize,
    ) -> Result<Entry, Error> {
        let bytes = self.page(reader, position / PAGE_ENTRIES)?[position % PAGE_ENTRIES];
        Entry::decode(&bytes, &self.header)
    }

    pub fn find<S: Storage, C: Clock>(
        &mut self,
        reader: &mut Reader<S, C>,
        key: u64,
    ) -> Result<Option<Entry>, Error> {
        let pages = self.header.pages();
        let fence =
            self.fences[..pages.div_ceil(self.stride)].partition_point(|&first| first <= key);
        let (mut low, mut high) =
            (fence.saturating_sub(1) * self.stride, pages.min(fence * self.stride));
        while low < high {
            let middle = low.midpoint(high);
            let entries = self.page(reader, middle)?;
            match entries.binary_search_by_key(&key, Entry::key_of) {
                Ok(at) => return self.get(reader, middle * PAGE_ENTRIES + at).map(Some),
                Err(0) => high = middle,
                Err(at) if at == entries.len() => low = middle + 1,
                Err(_) => break,
            }
        }
        Ok(None)
    }
}
