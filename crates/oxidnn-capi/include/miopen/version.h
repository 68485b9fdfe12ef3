/* The MIOpen release whose interface this is. Generated: do not edit. */
#pragma once

#define MIOPEN_VERSION_MAJOR 3
#define MIOPEN_VERSION_MINOR 5
#define MIOPEN_VERSION_PATCH 0
