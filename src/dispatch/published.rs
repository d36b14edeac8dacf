//! A value that admission can read while its owner is busy with a plan.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use parking_lot::{ArcRwLockReadGuard, ArcRwLockWriteGuard, RawRwLock, RwLock, RwLockReadGuard};

/// Only its owner changes it, and so reads it with no lock. A [`Reader`] waits only during an [`Edit`].
pub struct Published<T> {
    lock: Arc<RwLock<T>>,
    /// `None` during an edit.
    guard: Option<ArcRwLockReadGuard<RawRwLock, T>>,
}

pub struct Reader<T>(Arc<RwLock<T>>);

pub struct Edit<'a, T> {
    owner: &'a mut Published<T>,
    /// `None` once it is finished.
    guard: Option<ArcRwLockWriteGuard<RawRwLock, T>>,
}

impl<T> Published<T> {
    pub fn new(value: T) -> Self {
        let lock = Arc::new(RwLock::new(value));
        Self { guard: Some(lock.read_arc()), lock }
    }

    pub fn reader(&self) -> Reader<T> {
        Reader(self.lock.clone())
    }

    pub fn edit(&mut self) -> Edit<'_, T> {
        self.guard = None;
        Edit { guard: Some(self.lock.write_arc()), owner: self }
    }
}

impl<T> Edit<'_, T> {
    /// Lets readers in again. After this it can only be read.
    pub fn finish(&mut self) {
        if let Some(guard) = self.guard.take() {
            self.owner.guard = Some(ArcRwLockWriteGuard::downgrade(guard));
        }
    }
}

impl<T> Reader<T> {
    pub fn read(&self) -> RwLockReadGuard<'_, T> {
        self.0.read()
    }
}

impl<T: Default> Default for Published<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Deref for Published<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.guard.as_ref().expect("an edit borrows its owner")
    }
}

impl<T> Deref for Edit<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.guard.as_deref().unwrap_or_else(|| self.owner)
    }
}

impl<T> DerefMut for Edit<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.guard.as_mut().expect("it is not finished")
    }
}

impl<T> Drop for Edit<'_, T> {
    fn drop(&mut self) {
        self.finish();
    }
}
