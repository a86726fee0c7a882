//! A frame: many records of one source, or one marker.
//!
//! Stored as a version byte, the records' length (u32, little-endian) and an lz4
//! block of bincode records. The store adds the checksum.

use bincode::{BorrowDecode, Decode, Encode};

use crate::error::{Error, Result};
use crate::model::Millis;
use crate::model::raw::Doc;
use crate::model::token::Token;

const VERSION: u8 = 1;
const HEADER_BYTES: usize = 5;
/// Only a frame of one record is larger. redb rounds a value's space up to a power of two,
/// so this leaves room for a page's header, and for what lz4 adds to data that it cannot shrink.
const RAW_BYTES_TARGET: usize = (1 << 20) - (8 << 10);
/// A record's token, operation, time and two lengths.
const RECORD_FIXED_BYTES: usize = 40;
/// Trades the size of frames for speed. 1 is the usual lz4.
const ACCELERATION: i32 = 8;
const RAW_BYTES_MAX: usize = 256 << 20;
pub(super) const CODEC: bincode::config::Configuration<bincode::config::LittleEndian, bincode::config::Fixint> =
    bincode::config::standard().with_fixed_int_encoding();

#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub enum Operation {
    Snapshot,
    Insert,
    Update,
    Replace,
    Delete,
}

impl Operation {
    pub const ALL: [Operation; 5] = [Self::Snapshot, Self::Insert, Self::Update, Self::Replace, Self::Delete];

    pub fn name(self) -> &'static str {
        ["snapshot", "insert", "update", "replace", "delete"][self as usize]
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, BorrowDecode)]
pub struct Record<'a> {
    pub token: Token,
    pub operation: Operation,
    pub changed_at: Millis,
    pub key: &'a str,
    /// Raw BSON. A delete has at most its `_id`. Empty for an update whose document a later record carries.
    pub document: &'a [u8],
}

impl<'a> Record<'a> {
    pub fn doc(&self) -> Doc<'a> {
        Doc(self.document)
    }

    /// Whether the record changes a table, rather than only noting that an update happened.
    pub fn loads(&self) -> bool {
        self.operation == Operation::Delete || !self.document.is_empty()
    }
}

/// A turning point in a source's life.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub enum Marker {
    SnapshotBegan(Token),
    SnapshotEnded(Token),
    /// The collection holds nothing older than this.
    Emptied(Token),
    /// Changes are followed from here, with no copy of what came before.
    Followed(Token),
}

impl Marker {
    pub fn token(self) -> Token {
        let (Marker::SnapshotBegan(token)
        | Marker::SnapshotEnded(token)
        | Marker::Emptied(token)
        | Marker::Followed(token)) = self;
        token
    }

    /// Whether the log from here on is enough to build the table from nothing.
    pub fn is_origin(self) -> bool {
        !matches!(self, Marker::SnapshotEnded(_))
    }

    pub fn floor(self) -> Option<Token> {
        matches!(self, Marker::SnapshotEnded(_) | Marker::Emptied(_)).then(|| self.token())
    }
}

pub struct Frame {
    pub bytes: Vec<u8>,
    pub(super) raw_bytes: usize,
    pub(super) token_min: Token,
    pub(super) marker: Option<Marker>,
}

impl Frame {
    fn new(raw: &[u8], token_min: Token, marker: Option<Marker>) -> Frame {
        let mut bytes = vec![0; HEADER_BYTES + lz4_flex::block::get_maximum_output_size(raw.len())];
        bytes[0] = VERSION;
        bytes[1..HEADER_BYTES].copy_from_slice(&(raw.len() as u32).to_le_bytes());
        let mode = Some(lz4::block::CompressionMode::FAST(ACCELERATION));
        let length = lz4::block::compress_to_buffer(raw, mode, false, &mut bytes[HEADER_BYTES..])
            .expect("sized for the worst case");
        bytes.truncate(HEADER_BYTES + length);
        Frame { bytes, raw_bytes: raw.len(), token_min, marker }
    }

    pub fn marking(marker: Marker) -> Frame {
        Frame::new(&[], marker.token(), Some(marker))
    }
}

/// Packs one source's records into frames.
#[derive(Default)]
pub struct Packer {
    frames: Vec<Frame>,
    raw: Vec<u8>,
    token_min: Option<Token>,
    /// Records and their documents' bytes, by operation.
    pub counts: [(u64, u64); Operation::ALL.len()],
}

impl Packer {
    pub fn push(&mut self, record: Record<'_>) {
        if self.raw.len() + RECORD_FIXED_BYTES + record.key.len() + record.document.len() > RAW_BYTES_TARGET {
            self.close();
        }
        // Growing by doubling would copy a large frame several times.
        if self.raw.len() > RAW_BYTES_TARGET / 16 && self.raw.capacity() < RAW_BYTES_TARGET {
            self.raw.reserve(RAW_BYTES_TARGET);
        }
        bincode::encode_into_std_write(record, &mut self.raw, CODEC).expect("a Vec takes any write");
        self.token_min = Some(self.token_min.map_or(record.token, |token| token.min(record.token)));
        let (records, bytes) = &mut self.counts[record.operation as usize];
        *records += 1;
        *bytes += record.document.len() as u64;
    }

    fn close(&mut self) {
        if let Some(token_min) = self.token_min.take() {
            self.frames.push(Frame::new(&self.raw, token_min, None));
            self.raw.clear();
        }
    }

    pub fn finish(mut self) -> Vec<Frame> {
        self.close();
        self.frames
    }
}

/// A frame's records, decompressed.
pub struct Unpacked(Vec<u8>);

impl Unpacked {
    pub fn new(frame: &[u8]) -> Result<Unpacked> {
        let unreadable = || Error::damaged("a log frame cannot be decompressed");
        let ([version, length @ ..], block) = frame.split_first_chunk::<HEADER_BYTES>().ok_or_else(unreadable)?;
        if *version != VERSION {
            return Err(super::folder::newer_format(u32::from(*version)));
        }
        let length = u32::from_le_bytes(*length) as usize;
        // lz4 cannot shrink anything more than 255 times.
        let plausible = length <= RAW_BYTES_MAX.min(block.len() * 255);
        let raw = plausible.then(|| lz4_flex::block::decompress(block, length).ok()).flatten();
        raw.filter(|raw| raw.len() == length).map(Unpacked).ok_or_else(unreadable)
    }

    /// The frame without the records that `is_doomed` picks, if there are any.
    pub fn without(&self, mut is_doomed: impl FnMut(&Record<'_>) -> bool) -> Result<Option<Frame>> {
        let all: Vec<_> = self.records().collect::<Result<_>>()?;
        let (doomed, kept): (Vec<_>, Vec<_>) = all.into_iter().partition(&mut is_doomed);
        if doomed.is_empty() {
            return Ok(None);
        }
        let mut raw = Vec::new();
        kept.into_iter().for_each(|record| {
            _ = bincode::encode_into_std_write(record, &mut raw, CODEC).expect("a Vec takes any write")
        });
        Ok(Some(Frame::new(&raw, Token::default(), None)))
    }

    pub fn records(&self) -> impl Iterator<Item = Result<Record<'_>>> {
        let mut rest = self.0.as_slice();
        std::iter::from_fn(move || {
            let decoded = (!rest.is_empty()).then(|| bincode::borrow_decode_from_slice(rest, CODEC))?;
            rest = decoded.as_ref().map_or(&[], |(_, length)| &rest[*length..]);
            Some(decoded.map(|(record, _)| record).map_err(|_| Error::damaged("a log record cannot be decoded")))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_of_noise_fill_their_pages_and_only_a_lone_record_overflows_one() {
        const PAGE_BYTES: usize = 1 << 20;
        let mut rng = fastrand::Rng::with_seed(1);
        let mut packer = Packer::default();
        let sizes = [vec![20_000; 150], vec![PAGE_BYTES], vec![3; 50_000]].concat();
        for size in &sizes {
            let document = &Vec::from_iter(std::iter::repeat_with(|| rng.u8(..)).take(*size));
            packer.push(Record {
                token: Token::at(1),
                operation: Operation::Insert,
                changed_at: 1,
                key: "n:1",
                document,
            });
        }

        let frames = packer.finish();
        let counts: Vec<_> =
            frames.iter().map(|frame| Unpacked::new(&frame.bytes).unwrap().records().count()).collect();
        assert_eq!(counts[..4], [51, 51, 48, 1]);
        assert_eq!(counts.iter().sum::<usize>(), sizes.len());
        for (frame, count) in frames.iter().zip(counts) {
            assert!(count == 1 || (frame.raw_bytes <= RAW_BYTES_TARGET && frame.bytes.len() < PAGE_BYTES - 1024));
        }
    }
}
