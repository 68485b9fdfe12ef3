/* The symbol attributes that MIOpen's users may name in declarations of their own. */
#pragma once

#ifdef __GNUC__
#define MIOPEN_EXPORT __attribute__((visibility("default")))
#define MIOPEN_NO_EXPORT __attribute__((visibility("hidden")))
#define MIOPEN_DEPRECATED __attribute__((deprecated))
#else
#define MIOPEN_EXPORT
#define MIOPEN_NO_EXPORT
#define MIOPEN_DEPRECATED
#endif

#define MIOPEN_DEPRECATED_EXPORT MIOPEN_EXPORT MIOPEN_DEPRECATED
#define MIOPEN_DEPRECATED_NO_EXPORT MIOPEN_NO_EXPORT MIOPEN_DEPRECATED
