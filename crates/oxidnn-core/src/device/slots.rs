//! Scratch that is reused from call to call, on streams that belong to the caller.

use std::sync::{Arc, Weak};

use super::stream_id::StreamId;
use super::{Event, Stream};
use crate::Result;

/// A program that keeps making streams must not keep gaining memory. Further streams take turns with these slots.
const MAX_STREAMS: usize = 64;

/// Values, such as blocks of memory, of which no two pieces of work that may overlap get the same one.
///
/// Each stream has its own. So has each graph that is captured from a stream, since a graph may be launched at any time
/// and on any stream. No value is dropped before the whole is: one that is no longer needed goes to the next taker.
pub struct StreamSlots<T> {
    /// The one that was acquired last comes last.
    slots: Vec<Slot<T>>,
}

struct Slot<T> {
    value: T,
    /// Only compared, since the caller may have destroyed it.
    stream: StreamId,
    /// The capture's number and a token that lives as long as its graph, if the slot is a graph's.
    graph: Option<(u64, Weak<()>)>,
    /// Follows the last use, if the slot is a GPU stream's.
    last_use: Option<Event>,
}

impl<T> Default for StreamSlots<T> {
    fn default() -> Self {
        Self { slots: Vec::new() }
    }
}

impl<T: Default> StreamSlots<T> {
    /// Whether nothing has been acquired yet.
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// The value for work on `stream`. Call [`release`](Self::release) once that work is queued.
    pub fn acquire(&mut self, stream: &Stream) -> Result<&mut T> {
        let backend = stream.device().backend();
        // SAFETY: the stream is live, and is this back end's.
        let capture = backend.map_or(Ok(None), |backend| unsafe { backend.capture_id(stream.handle()) })?;
        let id = StreamId::of(stream);
        let is_own = |slot: &Slot<T>| slot.stream == id && slot.graph.as_ref().map(|graph| graph.0) == capture;
        let own = self.slots.iter().rposition(is_own);

        let mut new_graph = None;
        if let (Some(backend), Some(capture), None) = (backend, capture, own) {
            let token = Arc::new(());
            new_graph = Some((capture, Arc::downgrade(&token)));
            // SAFETY: likewise.
            unsafe { backend.attach_to_capture(stream.handle(), token)? };
        }
        let index = own.or_else(|| self.spare(capture.is_some()));
        // A stream waits for its own slot too: a new stream may have the handle of one that was destroyed while at work.
        if let Some(event) = index.and_then(|index| self.slots[index].last_use.as_ref()) {
            event.precede(stream)?;
        }

        let slot = match index.map(|index| self.slots.remove(index)) {
            Some(slot) if own.is_some() => slot,
            Some(slot) => Slot { stream: id, graph: new_graph, ..slot },
            None => Slot { value: T::default(), stream: id, graph: new_graph, last_use: None },
        };
        self.slots.push(slot);
        let last = self.slots.len() - 1;
        Ok(&mut self.slots[last].value)
    }

    /// Marks the end of the work that uses what was acquired last.
    pub fn release(&mut self, stream: &Stream) -> Result<()> {
        let slot = self.slots.last_mut().filter(|slot| slot.graph.is_none());
        if let Some(slot) = slot.filter(|_| stream.device().is_gpu()) {
            slot.last_use = Some(Event::record(stream)?);
        }
        Ok(())
    }

    /// A slot that may change hands: that of a graph which is gone, or else the stream's that was used longest ago.
    fn spare(&self, for_graph: bool) -> Option<usize> {
        let is_abandoned = |slot: &Slot<T>| slot.graph.as_ref().is_some_and(|(_, token)| token.strong_count() == 0);
        let abandoned = self.slots.iter().position(is_abandoned);
        // A graph cannot wait for work from outside its capture, so it never takes a stream's slot.
        let streams = self.slots.iter().filter(|slot| slot.graph.is_none()).count();
        if for_graph || streams < MAX_STREAMS {
            return abandoned;
        }
        self.slots.iter().position(|slot| slot.graph.is_none())
    }
}
