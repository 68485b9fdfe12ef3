//! Telling queues apart. A handle is not enough, since the per-thread stream is one handle for many queues.

use std::sync::{Arc, Weak};

use super::stream::{Queue, Stream};
use crate::gpu::Handle;

thread_local! {
    /// Stands for this thread for as long as it runs.
    static THREAD: Arc<()> = Arc::new(());
}

/// The queue that a [`Stream`] meant on some thread. It keeps a queue of our own alive.
pub(super) struct StreamId {
    queue: Arc<Queue>,
    source: Source,
}

/// Where more work for a queue can come from.
enum Source {
    /// The clones of a [`Stream`] of our own.
    Clones(Weak<()>),
    /// The thread whose per-thread stream it is.
    Thread(Weak<()>),
    /// Anyone who borrows the handle.
    Anywhere,
}

fn this_thread() -> Weak<()> {
    // A thread that is ending may have lost its token, and then counts as one that has ended.
    THREAD.try_with(Arc::downgrade).unwrap_or_else(|_| Arc::downgrade(&Arc::new(())))
}

impl StreamId {
    /// The queue that `stream` means on this thread.
    pub fn of(stream: &Stream) -> Self {
        let source = match &stream.open {
            Some(open) => Source::Clones(Arc::downgrade(open)),
            None if stream.handle() == Handle::PER_THREAD_STREAM => Source::Thread(this_thread()),
            None => Source::Anywhere,
        };
        Self { queue: stream.queue.clone(), source }
    }

    /// A handle that follows this queue's work, for use on the calling thread.
    pub fn handle(&self) -> Handle {
        match &self.source {
            // Another thread's stream has no name here, but the legacy stream waits for it.
            Source::Thread(thread) if !thread.ptr_eq(&this_thread()) => Handle::LEGACY_STREAM,
            _ => self.queue.handle,
        }
    }

    /// Whether all the work that it will ever get has been queued.
    pub fn is_closed(&self) -> bool {
        match &self.source {
            Source::Clones(source) | Source::Thread(source) => source.strong_count() == 0,
            Source::Anywhere => false,
        }
    }
}

impl PartialEq for StreamId {
    fn eq(&self, other: &Self) -> bool {
        match (&self.source, &other.source) {
            (Source::Clones(ours), Source::Clones(theirs)) | (Source::Thread(ours), Source::Thread(theirs)) => {
                ours.ptr_eq(theirs)
            }
            (Source::Anywhere, Source::Anywhere) => self.queue.handle == other.queue.handle,
            _ => false,
        }
    }
}
