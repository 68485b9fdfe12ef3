"""`torch.compile(model, backend="oxidnn")`: Inductor, with passes that put our ops into its graph.

| Module | Job |
| --- | --- |
| `backend` | What PyTorch calls, and the order of the passes |
| `graph` | Reading and editing a graph |
| `products`, `epilogue`, `upsampling`, `norms`, `pooling`, `attention`, `activations` | The patterns |
| `prologue`, `totals`, `concatenation` | The patterns that improve those calls |
| `coefficients`, `requests` | What patterns share |
| `decompose`, `layouts` | What follows them |
| `call`, `lowering` | One plan as a node of the graph, and as a line of generated code |
| `ahead` | Compiling the kernels before the first run |
| `notes` | What became of each op, for `report` |
| `inductor` | The compiler's private names |

Importing the compiler takes seconds, so this file and `notes` do not.
"""
