from token_adapter.d2.study.settings import CONTROL_SCALES as CONTROL_SCALES
from token_adapter.d2.study.settings import Setting as Setting
from token_adapter.d2.study.settings import changed as changed
from token_adapter.d2.study.settings import last_blocks as last_blocks
from token_adapter.d2.study.settings import parse_setting as parse_setting
from token_adapter.d2.study.settings import stack_depth as stack_depth
from token_adapter.d2.study.settings import usual_settings as usual_settings
from token_adapter.d2.study.settings import with_baselines as with_baselines
